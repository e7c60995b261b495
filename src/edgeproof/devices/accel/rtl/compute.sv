// The buffers and the pipeline, which never stalls: a step starts only while the writer has room for its result.
//
//   stage  0 sequencer   1-5 input ports   6 operands   7 products   8-9 their sum   10 accumulator   11-17 requantizer
//
// In a convolution all lanes get the same DEPTH input values. In a depthwise layer each lane gets its own channel from
// three rows; with 16 products a lane, the two columns before it are kept too, so a 3x3 window takes one step.
//
// A tile's settings travel beside its steps, so the next tile follows after one cycle. That cycle carries the log entry.
module compute #(parameter int DEPTH = 16, INPUT_BITS = 16, WEIGHT_BITS = 14) (
    input logic clock, reset, start, chained,
    input logic [1279:0] next_tile,
    input logic tile_ready, more_tiles, has_room,
    input logic [31:0] output_base, log_base, cycles, load_wait_cycles, store_wait_cycles,
    output logic tile_taken, idle,
    output logic computing, load_wait, store_wait,  // as the end of the pipeline sees them
    output logic [31:0] computed,

    input logic [127:0] beat,
    input logic input_write, weight_write,
    input logic [8:0] parameter_write,
    input logic [INPUT_BITS-5:0] input_word,
    input logic [WEIGHT_BITS-1:0] weight_beat,
    input logic [6:0] parameter_group,

    output logic result_valid, result_is_log,
    output logic [31:0] result_address,
    output logic [15:0] result_lanes,
    output logic [127:0] result
);
  `include "engine_map.svh"
  `define FIELD(name, bits) tile[32*name+:bits]
  `define MODE(name) tile[32*D_MODE+name]
  // Declares `name`: a value of stage 0 as it is at that stage.
  `define AT(stage, name, bits, value) \
  logic [bits-1:0] name; \
  delay #(.WIDTH(bits), .CYCLES(stage)) name``_delay (.clock, .now(value), .later(name));
  localparam int BANK_BITS = $clog2(DEPTH), STEP_BITS = WEIGHT_BITS - BANK_BITS, LAST = 17, ROW = 16 * 9;

  logic [1279:0] tile;
  logic begins, ended, walking, at_end, first, gives_result;
  logic signed [23:0] y, x;
  logic [STEP_BITS-1:0] weight_step;
  logic [5:0] group;
  logic [31:0] address, log_address;
  logic [15:0] lanes;
  wire advance = walking && has_room;
  sequencer #(.DEPTH(DEPTH), .STEP_BITS(STEP_BITS)) sequencer (.*);

  logic [LAST:1] valid, giving, ending, starved, blocked;
  assign tile_taken = tile_ready && !begins && (!walking || (advance && at_end));
  assign {computing, load_wait, store_wait} = {valid[LAST], starved[LAST], blocked[LAST]};

  always_ff @(posedge clock) begin
    {begins, ended} <= {tile_taken, advance && at_end};
    if (tile_taken) tile <= next_tile;
    valid <= {valid[LAST-1:1], advance};
    giving <= {giving[LAST-1:1], advance && gives_result};
    ending <= {ending[LAST-1:1], ended};
    starved <= {starved[LAST-1:1], !begins && !walking && more_tiles};
    blocked <= {blocked[LAST-1:1], walking ? !has_room : !begins && !more_tiles};
    idle <= !tile_taken && !begins && !walking && !ended && valid == 0 && ending == 0;
    if (ending[LAST]) {computed, log_address} <= {computed + 32'd1, log_address + 32'd16};
    if (start) {computed, log_address, starved, blocked} <= {32'd0, log_base, {LAST{1'b1}}, {LAST{1'b0}}};
    if (reset) {begins, ended, valid, giving, ending} <= '0;
  end

  // The three ports read three rows. In a paired tile the first two read the same row, for the lower and the upper lanes.
  localparam int TAPS = DEPTH >= 9 ? 9 : 3, PART = DEPTH / 3;
  logic [TAPS*ROW-1:0] window;  // three rows of this column, then of the two before it
  `AT(1, place, INPUT_BITS, `FIELD(D_PLACE, INPUT_BITS))
  `AT(1, y_limit, 24, `FIELD(D_Y_LIMIT, 24))
  `AT(1, x_limit, 24, `FIELD(D_X_LIMIT, 24))
  `AT(4, unsigned_input, 1, `MODE(M_UNSIGNED))
  for (genvar k = 0; k < 3; k++) begin : g_port
    wire second_pixel = `MODE(M_PAIRED) && {1'b0, group, k == 1} >= `FIELD(D_PAIR_SPLIT, 8);
    `AT(1, own_y, 24, k == 0 || `MODE(M_PAIRED) ? y : y + (`FIELD(D_Y_TAP, 24) << (k / 2)))
    `AT(1, own_x, 24, k < 2 && second_pixel ? x + `FIELD(D_PAIR_STEP, 24) : x)
    `AT(4, zero, 8, k == 1 && `MODE(M_ADD) ? tile[32*D_ADD_OPERAND+:8] : `FIELD(D_ZEROS, 8))
    input_port #(.INPUT_BITS(INPUT_BITS)) port (
        .y(own_y), .x(own_x), .is_unsigned(unsigned_input), .values(window[ROW*k+:ROW]), .*
    );
  end

  `AT(5, depthwise, 1, `MODE(M_DEPTHWISE))
  `AT(5, paired, 1, `MODE(M_PAIRED))
  `AT(5, three_rows, 1, `MODE(M_THREE_ROWS))
  if (TAPS == 9) begin : g_sliding
    `AT(5, sliding, 1, `MODE(M_SLIDING))
    `AT(5, window_group, 6, group)
    logic [6*ROW-1:0] earlier[64];
    always_ff @(posedge clock) if (valid[5]) earlier[window_group] <= window[6*ROW-1:0];
    assign window[9*ROW-1:3*ROW] = sliding ? earlier[window_group] : '0;
  end
  wire [DEPTH*9-1:0] parts = (DEPTH * 9)'({window[2*ROW+:9*PART], window[ROW+:9*PART], window[0+:9*PART]});
  wire [DEPTH*9-1:0] lower = three_rows ? parts : window[0+:9*DEPTH], upper = paired ? window[ROW+:9*DEPTH] : lower;

  `AT(4, weight_address, STEP_BITS, weight_step)
  logic [DEPTH*128-1:0] weights;  // by product, then by lane
  for (genvar k = 0; k < DEPTH; k++) begin : g_weights
    logic [127:0] bank[2**STEP_BITS];
    always_ff @(posedge clock) begin
      if (weight_write && weight_beat[BANK_BITS-1:0] == k) bank[weight_beat[WEIGHT_BITS-1:BANK_BITS]] <= beat;
      weights[128*k+:128] <= bank[weight_address];
    end
  end

  // The biases are for stage 8, and the rest for stage 10.
  wire [6:0] parameter_address = `FIELD(D_PARAMETER_PLACE, 7) + (`MODE(M_SHARED) ? 7'd0 : 7'(group));
  `AT(7, bias_address, 7, parameter_address)
  `AT(9, scale_address, 7, parameter_address)
  /* verilator lint_off UNUSEDSIGNAL */  // A multiplier's top bit is 0.
  logic [PARAMETER_BEATS*128-1:0] parameters;
  /* verilator lint_on UNUSEDSIGNAL */
  for (genvar k = 0; k < PARAMETER_BEATS; k++) begin : g_parameters
    logic [127:0] bank[128];
    wire [6:0] wanted = k < 4 ? bias_address : scale_address;
    wire [127:0] word = bank[wanted];
    always_ff @(posedge clock) if (parameter_write[k]) bank[parameter_group] <= beat;
    delay #(.WIDTH(128), .CYCLES(1)) read (.clock, .now(word), .later(parameters[128*k+:128]));
  end

  // ADD's second operand is rounded to 11 bits less, and then shifted with ties away from zero.
  wire [3:0] operand_shift = tile[32*D_ADD_OPERAND+8+:4];
  wire [14:0] half = 15'(16'd1 << operand_shift >> 1), below_half = ~(15'h7fff << operand_shift) >> 1;
  `AT(6, add_multiplier, 31, `FIELD(D_ADD_MULTIPLIER, 31))
  `AT(7, add_bump_up, 26, {half, 11'h400})
  `AT(7, add_bump_down, 26, {below_half, 11'h400})
  `AT(8, add_shift, 4, operand_shift)
  `AT(8, adds, 1, `MODE(M_ADD))
  `AT(5, is_unsigned, 1, `MODE(M_UNSIGNED))
  `AT(5, filter_zero, 8, tile[32*D_ZEROS+8+:8])
  `AT(8, takes_largest, 1, `MODE(M_LARGEST))
  `AT(9, keeps_largest, 1, `MODE(M_LARGEST))
  `AT(9, first_step, 1, first)
  `AT(11, rounding, 2, tile[32*D_MODE+M_ROUNDING+:2])
  `AT(15, output_zero, 10, tile[32*D_ZEROS+16+:10])
  `AT(16, lowest, 10, `FIELD(D_LIMITS, 10))
  `AT(16, highest, 10, tile[32*D_LIMITS+16+:10])

  logic [127:0] outputs;
  for (genvar n = 0; n < 16; n++) begin : g_lane
    logic [DEPTH*9-1:0] own_values;
    logic [DEPTH*8-1:0] own_weights;
    logic [31:0] sum;
    for (genvar k = 0; k < DEPTH; k++) begin : g_operand
      wire [8:0] common = n < 8 ? lower[9*k+:9] : upper[9*k+:9];
      assign own_values[9*k+:9]  = !depthwise ? common : k < TAPS ? window[ROW*(k%TAPS)+9*n+:9] : '0;
      assign own_weights[8*k+:8] = weights[128*k+8*n+:8];
    end
    lane #(.DEPTH(DEPTH)) lane (
        .values(own_values), .weights(own_weights), .zero(filter_zero),
        .accumulates(valid[9]), .first(first_step), .bias(parameters[32*n+:32]), .*
    );
    requantizer requantizer (
        .multiplier(parameters[512+32*n+:31]), .shift(parameters[1024+8*n+:8]), .zero(output_zero),
        .value(outputs[8*n+:8]), .*
    );
  end

  // The writer fills in a log entry's last word.
  `AT(LAST, target, 48, {address, lanes})
  assign result_is_log = ending[LAST];
  assign result_valid = giving[LAST] || (result_is_log && chained);
  assign {result_address, result_lanes} = result_is_log ? {log_address, 16'hffff} : target;
  assign result = result_is_log ? {32'b0, store_wait_cycles, load_wait_cycles, cycles} : outputs;
  `undef AT
  `undef MODE
  `undef FIELD
endmodule
