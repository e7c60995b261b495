// Fetches each tile: its descriptor, then its weights, then its input, as lines of runs of bytes.
module loader #(parameter int DEPTH = 16, INPUT_BITS = 16, WEIGHT_BITS = 14) (
    input logic clock, reset, start, stopping,
    input logic [31:0] program_base, tiles, input_base,
    output logic idle,

    output logic [1023:0] loaded_tile,
    output logic tile_ready,
    input logic tile_taken,

    // To the buffers.
    output logic [127:0] beat,
    output logic input_write, weight_write,
    output logic [8:0] parameter_write,
    output logic [INPUT_BITS-5:0] input_word,
    output logic [WEIGHT_BITS-1:0] weight_beat,
    output logic [6:0] parameter_group,

    output logic [31:0] m_axi_araddr,
    output logic [7:0] m_axi_arlen,
    output logic m_axi_arvalid,
    input logic m_axi_arready, m_axi_rvalid, m_axi_rlast,
    input logic [127:0] m_axi_rdata
);
  `include "engine_map.svh"
  `define FIELD(name, bits) loaded_tile[32*name+:bits]
  localparam logic [2:0] IDLE = 0, NEXT_TILE = 1, DESCRIPTOR = 2, WEIGHTS = 3, INPUT = 4, ARRIVING = 5, READY = 6;
  localparam int WORD_BITS = INPUT_BITS - 4;

  // A transfer is cut into bursts that end at multiples of 512 bytes, and so never cross a page.
  logic [2:0] state, purpose;
  logic [27:0] from;
  logic [19:0] beats_left;
  logic [WORD_BITS-1:0] to;
  logic [4:0] in_flight;
  wire [19:0] to_boundary = 20'd32 - 20'(from[4:0]);
  wire [19:0] burst = beats_left < to_boundary ? beats_left : to_boundary;
  wire issuing = beats_left != 0 && !stopping && in_flight < 16 && (!m_axi_arvalid || m_axi_arready);
  wire vacant = beats_left == 0 || (issuing && burst == beats_left);
  wire arrived = beats_left == 0 && in_flight == 0;

  logic [31:0] tiles_left, descriptor, line_from, run_from;
  logic [INPUT_BITS-1:0] line_to, run_to;
  logic [INPUT_BITS-1:0] runs_left, lines_left;
  wire [31:0] next_line_from = line_from + `FIELD(D_LINE_STEP, 32);
  wire [INPUT_BITS-1:0] next_line_to = line_to + `FIELD(D_LINE_PITCH, INPUT_BITS);
  assign idle = state == IDLE;
  assign tile_ready = state == READY;

  always_ff @(posedge clock) begin
    if (m_axi_arready) m_axi_arvalid <= 0;
    if (issuing) begin
      {m_axi_arvalid, m_axi_araddr, m_axi_arlen} <= {1'b1, from, 4'b0, burst[7:0] - 8'd1};
      from <= from + 28'(burst);
      to <= to + burst[WORD_BITS-1:0];
      beats_left <= beats_left - burst;
    end
    case (state)
      IDLE: if (start) {state, tiles_left, descriptor} <= {NEXT_TILE, tiles, program_base};
      NEXT_TILE:
      if (tiles_left == 0) state <= IDLE;
      else begin
        {state, purpose, from, beats_left} <= {DESCRIPTOR, DESCRIPTOR, descriptor[31:4], 20'd8};
        descriptor <= descriptor + 128;
        tiles_left <= tiles_left - 1;
      end
      DESCRIPTOR: if (arrived) state <= WEIGHTS;
      WEIGHTS: begin
        purpose <= WEIGHTS;
        from <= 28'((program_base + `FIELD(D_WEIGHTS, 32)) >> 4);
        beats_left <= 20'(`FIELD(D_WEIGHT_BYTES, 24) >> 4);
        {line_from, run_from} <= {2{input_base + `FIELD(D_INPUT, 32)}};
        {line_to, run_to} <= {2{`FIELD(D_PLACE, INPUT_BITS)}};
        {runs_left, lines_left} <= {`FIELD(D_RUNS, INPUT_BITS), `FIELD(D_LINES, INPUT_BITS)};
        state <= INPUT;
      end
      INPUT:
      if (lines_left == 0) state <= ARRIVING;
      else if (vacant) begin  // A run keeps its place within a beat, so no byte has to be moved.
        {purpose, from, to} <= {INPUT, run_from[31:4], run_to[INPUT_BITS-1:4]};
        beats_left <= (20'(run_from[3:0]) + `FIELD(D_RUN_BYTES, 20) + 20'd15) >> 4;
        run_from <= run_from + `FIELD(D_RUN_STEP, 32);
        run_to <= run_to + `FIELD(D_RUN_PITCH, INPUT_BITS);
        runs_left <= runs_left - 1;
        if (runs_left == 1) begin
          {line_from, run_from, line_to, run_to} <= {{2{next_line_from}}, {2{next_line_to}}};
          runs_left <= `FIELD(D_RUNS, INPUT_BITS);
          lines_left <= lines_left - 1;
        end
      end
      ARRIVING: if (arrived) state <= READY;
      default: if (tile_taken) state <= NEXT_TILE;
    endcase
    if (stopping) {state, beats_left} <= {in_flight == 0 ? IDLE : ARRIVING, 20'd0};
    if (reset) {state, beats_left, m_axi_arvalid} <= '0;
  end

  // Bursts come back in order, so a queue says where each belongs.
  logic [2:0] arriving;
  logic [WORD_BITS-1:0] first_word, beat_in_burst;
  fifo #(.WIDTH(3 + WORD_BITS), .BITS(4)) bursts (
      .push(issuing), .data({purpose, to}), .pop(m_axi_rvalid && m_axi_rlast), .head({arriving, first_word}),
      .count(in_flight), .*
  );

  logic [WEIGHT_BITS:0] beat_in_group;
  wire [WEIGHT_BITS:0] group_beats = (WEIGHT_BITS + 1)'(PARAMETER_BEATS + DEPTH * `FIELD(D_STEPS, 16));
  wire weight_arrives = m_axi_rvalid && arriving == WEIGHTS, half = loaded_tile[32*D_MODE+M_WEIGHT_HALF];
  assign beat = m_axi_rdata;
  assign input_write = m_axi_rvalid && arriving == INPUT;
  assign input_word = first_word + beat_in_burst;
  assign weight_write = weight_arrives && 32'(beat_in_group) >= PARAMETER_BEATS;
  assign parameter_write = 9'(weight_arrives) << beat_in_group;

  always_ff @(posedge clock) begin
    if (m_axi_rvalid) beat_in_burst <= m_axi_rlast ? '0 : beat_in_burst + 1;
    if (m_axi_rvalid && arriving == DESCRIPTOR) loaded_tile <= {m_axi_rdata, loaded_tile[1023:128]};
    if (weight_write) weight_beat <= weight_beat + 1;
    if (weight_arrives) beat_in_group <= beat_in_group + 1;
    if (weight_arrives && beat_in_group + 1'b1 == group_beats) begin
      beat_in_group   <= 0;
      parameter_group <= parameter_group + 1;
    end
    if (state == WEIGHTS) begin
      beat_in_group <= 0;
      weight_beat <= {half, {(WEIGHT_BITS - 1) {1'b0}}};
      parameter_group <= {half, 6'b0};
    end
    if (reset) beat_in_burst <= 0;
  end
  `undef FIELD
endmodule
