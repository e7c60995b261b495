// Fetches descriptors a few ahead, and for each tile its weights and then its input, as lines of runs of bytes. It does
// not wait for one tile's data before it asks for the next one's.
module loader #(parameter int DEPTH = 16, INPUT_BITS = 16, WEIGHT_BITS = 14) (
    input logic clock, reset, start, stopping,
    input logic [31:0] program_base, tiles, input_base, computed, written,
    output logic idle, chained,

    output logic [1279:0] next_tile,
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
  `define FIELD(name, bits) tile[32*name+:bits]
  localparam logic [3:0] IDLE = 0, NEXT_TILE = 1, SET_UP = 2, AWAIT_BUFFERS = 3, PARAMETERS = 4, WEIGHTS = 5;
  localparam logic [3:0] AWAIT_WRITES = 6, INPUT = 7, REQUESTED = 8, ENDING = 9;
  localparam logic [1:0] TO_DESCRIPTORS = 0, TO_PARAMETERS = 1, TO_WEIGHTS = 2, TO_INPUT = 3;
  localparam int BANK_BITS = $clog2(DEPTH), STEP_BITS = WEIGHT_BITS - BANK_BITS;
  // A place counts beats. That of a descriptor or of parameters is 16 times the entry's number.
  localparam int LARGER_BITS = WEIGHT_BITS > INPUT_BITS - 4 ? WEIGHT_BITS : INPUT_BITS - 4;
  localparam int PLACE_BITS = LARGER_BITS > 11 ? LARGER_BITS : 11;
  localparam logic [5:0] DESCRIPTORS_AHEAD = 4;

  // A transfer is cut into bursts that end at multiples of 512 bytes, and so never cross a page.
  logic busy;
  logic [1:0] purpose;
  logic [27:0] from;
  logic [19:0] beats_left, bursts_asked, bursts_arrived;
  logic [PLACE_BITS-1:0] to;
  logic [4:0] in_flight;
  wire [5:0] to_boundary = 6'd32 - 6'(from[4:0]);
  wire last_burst = beats_left[19:6] == 0 && beats_left[5:0] <= to_boundary;
  wire issuing = busy && !stopping && !in_flight[4] && (!m_axi_arvalid || m_axi_arready);
  wire vacant = !busy || (issuing && last_burst);

  // The descriptors are a ring of 32. Each is asked for, arrives, has its data asked for, and is handed on.
  logic [5:0] asked, arrived, loading, handed;
  logic [1279:0] arrived_tile, loaded_tile;
  logic [19:0] last_bursts[32];
  /* verilator lint_off UNUSEDSIGNAL */  // Each part reads only its own fields.
  logic [1279:0] tile;
  /* verilator lint_on UNUSEDSIGNAL */

  logic [3:0] state;
  logic [31:0] tiles_left, descriptor, line_from, run_from, before_previous, after_computed;
  logic [27:0] weights_from;
  logic [20:0] weights_left;
  logic [WEIGHT_BITS-1:0] weights_to;
  logic [6:0] group;
  logic [INPUT_BITS-1:0] line_to, run_to, runs_left, lines_left;
  logic [19:0] run_reach;
  logic more_tiles;
  wire [19:0] group_beats = 20'(`FIELD(D_STEPS, 16)) << BANK_BITS;
  wire [3:0] descriptor_beats = chained ? 4'(LINK_BEATS) : 4'(TILE_BEATS);
  wire [31:0] next_line_from = line_from + `FIELD(D_LINE_STEP, 32);
  wire [INPUT_BITS-1:0] next_line_to = line_to + `FIELD(D_LINE_PITCH, INPUT_BITS);
  wire [5:0] held = asked - handed;
  wire may_ask = more_tiles && asked - loading < DESCRIPTORS_AHEAD && held < 32;
  assign idle = state == IDLE;

  // Outside a chain a tile names one half of the buffers, which is free once the tile before the previous one is done.
  function automatic logic [1279:0] placed(input logic [1279:0] given, input logic in_chain);
    placed = given;
    if (!in_chain) begin
      placed[32*D_WEIGHT_PLACE+:32] = 32'(given[32*D_MODE+M_WEIGHT_HALF]) << (STEP_BITS - 1);
      placed[32*D_PARAMETER_PLACE+:32] = 32'(given[32*D_MODE+M_WEIGHT_HALF]) << 6;
    end
  endfunction

  always_ff @(posedge clock) begin
    if (m_axi_arready) m_axi_arvalid <= 0;
    if (issuing) begin
      {m_axi_arvalid, m_axi_araddr} <= {1'b1, from, 4'b0};
      m_axi_arlen <= {3'b0, last_burst ? beats_left[4:0] - 5'd1 : ~from[4:0]};
      {busy, from} <= {!last_burst, from[27:5] + 23'd1, 5'b0};
      to <= to + PLACE_BITS'(to_boundary);
      beats_left <= beats_left - 20'(to_boundary);
      bursts_asked <= bursts_asked + 1;
    end
    case (state)
      IDLE:
      if (start) begin
        {state, chained, descriptor} <= {NEXT_TILE, tiles[CHAIN_BIT], program_base};
        {tiles_left, more_tiles} <= {1'b0, tiles[CHAIN_BIT-1:0], tiles[CHAIN_BIT-1:0] != 0};
        {asked, loading, bursts_asked, before_previous} <= {32'b0, -32'd1};
      end
      NEXT_TILE:
      if (may_ask) begin
        if (!busy) begin
          {busy, purpose, from, beats_left} <= {1'b1, TO_DESCRIPTORS, descriptor[31:4], 20'(descriptor_beats)};
          to <= PLACE_BITS'({asked[4:0], 4'b0});
          descriptor <= descriptor + 32'({descriptor_beats, 4'b0});
          {asked, tiles_left, more_tiles} <= {asked + 6'd1, tiles_left - 32'd1, tiles_left != 1};
        end
      end else if (arrived != loading) {state, tile} <= {SET_UP, placed(arrived_tile, chained)};
      else if (!more_tiles && asked == loading) state <= ENDING;
      SET_UP: begin
        weights_from <= 28'((program_base + `FIELD(D_WEIGHTS, 32)) >> 4);
        weights_left <= 21'(`FIELD(D_WEIGHT_BYTES, 24) >> 4) - 21'd1;  // below 0 when none are left
        {weights_to, group} <= {`FIELD(D_WEIGHT_PLACE, STEP_BITS), {BANK_BITS{1'b0}}, `FIELD(D_PARAMETER_PLACE, 7)};
        {line_from, run_from} <= {2{input_base + `FIELD(D_INPUT, 32)}};
        {line_to, run_to} <= {2{`FIELD(D_PLACE, INPUT_BITS)}};
        {runs_left, lines_left} <= {`FIELD(D_RUNS, INPUT_BITS), `FIELD(D_LINES, INPUT_BITS)};
        run_reach <= `FIELD(D_RUN_BYTES, 20) + 20'd15;
        after_computed <= chained ? `FIELD(D_AFTER_COMPUTED, 32) : before_previous;
        before_previous <= before_previous + 1;
        state <= AWAIT_BUFFERS;
      end
      AWAIT_BUFFERS: if ($signed(computed) >= $signed(after_computed)) state <= weights_left[20] ? AWAIT_WRITES : PARAMETERS;
      PARAMETERS:
      if (!busy) begin
        {busy, purpose, from, beats_left} <= {1'b1, TO_PARAMETERS, weights_from, 20'(PARAMETER_BEATS)};
        to <= PLACE_BITS'({group, 4'b0});
        {weights_from, weights_left} <= {weights_from + 28'(PARAMETER_BEATS), weights_left - 21'(group_beats) - 21'(PARAMETER_BEATS)};
        {state, group} <= {WEIGHTS, group + 7'd1};
      end
      WEIGHTS:
      if (!busy) begin
        {busy, purpose, from, beats_left, to} <= {1'b1, TO_WEIGHTS, weights_from, group_beats, PLACE_BITS'(weights_to)};
        {weights_from, weights_to} <= {weights_from + 28'(group_beats), weights_to + WEIGHT_BITS'(group_beats)};
        state <= weights_left[20] ? AWAIT_WRITES : PARAMETERS;
      end
      AWAIT_WRITES: if (!chained || written >= `FIELD(D_AFTER_WRITTEN, 32)) state <= INPUT;
      INPUT:
      if (lines_left == 0) state <= REQUESTED;
      else if (vacant) begin  // A run keeps its place within a beat, so no byte has to be moved.
        {busy, purpose, from, to} <= {1'b1, TO_INPUT, run_from[31:4], PLACE_BITS'(run_to[INPUT_BITS-1:4])};
        beats_left <= (20'(run_from[3:0]) + run_reach) >> 4;
        run_from <= run_from + `FIELD(D_RUN_STEP, 32);
        run_to <= run_to + `FIELD(D_RUN_PITCH, INPUT_BITS);
        runs_left <= runs_left - 1;
        if (runs_left == 1) begin
          {line_from, run_from, line_to, run_to} <= {{2{next_line_from}}, {2{next_line_to}}};
          runs_left <= `FIELD(D_RUNS, INPUT_BITS);
          lines_left <= lines_left - 1;
        end
      end
      REQUESTED:
      if (!busy) begin
        last_bursts[loading[4:0]] <= bursts_asked;
        {state, loading} <= {NEXT_TILE, loading + 6'd1};
      end
      default: if (handed == loading) state <= IDLE;
    endcase
    if (stopping) {state, busy} <= {in_flight == 0 ? IDLE : AWAIT_BUFFERS, 1'b0};
    if (reset) {state, busy, m_axi_arvalid} <= '0;
  end

  // Bursts come back in order, so a queue says where each belongs. A beat is stored one cycle after it arrives.
  logic [1:0] arriving, storing;
  logic [PLACE_BITS-1:0] first_place, place;
  logic [4:0] beat_in_burst;
  logic stores;
  fifo #(.WIDTH(2 + PLACE_BITS), .BITS(4)) bursts (
      .push(issuing), .data({purpose, to}), .pop(m_axi_rvalid && m_axi_rlast), .head({arriving, first_place}),
      .count(in_flight), .*
  );

  wire descriptor_write = stores && storing == TO_DESCRIPTORS;
  assign {input_write, input_word} = {stores && storing == TO_INPUT, place[INPUT_BITS-5:0]};
  assign {weight_write, weight_beat} = {stores && storing == TO_WEIGHTS, place[WEIGHT_BITS-1:0]};
  assign {parameter_write, parameter_group} = {9'(stores && storing == TO_PARAMETERS) << place[3:0], place[10:4]};

  for (genvar k = 0; k < LINK_BEATS; k++) begin : g_descriptors
    logic [127:0] bank[32];
    always_ff @(posedge clock) if (descriptor_write && place[3:0] == k) bank[place[8:4]] <= beat;
    assign {arrived_tile[128*k+:128], loaded_tile[128*k+:128]} = {bank[loading[4:0]], bank[handed[4:0]]};
  end

  // A tile is ready once its last burst has arrived. One that only loads is passed over.
  logic has_arrived;
  wire [19:0] bursts_since = bursts_arrived - last_bursts[handed[4:0]];
  wire only_loads = loaded_tile[32*D_MODE+M_LOAD_ONLY], hands_on = tile_taken || (has_arrived && !tile_ready);
  assign next_tile = placed(loaded_tile, chained);

  always_ff @(posedge clock) begin
    {stores, storing, place, beat} <= {m_axi_rvalid, arriving, first_place + PLACE_BITS'(beat_in_burst), m_axi_rdata};
    if (m_axi_rvalid) beat_in_burst <= m_axi_rlast ? '0 : beat_in_burst + 1;
    if (m_axi_rvalid && m_axi_rlast) bursts_arrived <= bursts_arrived + 1;
    if (descriptor_write && place[3:0] == descriptor_beats - 4'd1) arrived <= arrived + 1;
    if (hands_on) handed <= handed + 1;
    if (hands_on || idle || stopping || handed == loading || bursts_since >= 20'h80000) {has_arrived, tile_ready} <= '0;
    else {has_arrived, tile_ready} <= {1'b1, !only_loads};
    if (start) {arrived, handed, bursts_arrived} <= '0;
    if (reset) {beat_in_burst, stores, has_arrived, tile_ready} <= '0;
  end
  `undef FIELD
endmodule
