// The buffers and the pipeline, which never stalls: a step starts only while the writer has room for its result.
//
//   stage  0 sequencer   1 buffers   2 operands   3 products   4 their sum   5 accumulator   6-10 requantizer
//
// In a convolution all lanes get the same DEPTH input values. In a depthwise layer each lane gets its own channel from
// three rows; with 16 products a lane, the two columns before it are kept too, so a 3x3 window takes one step.
module compute #(parameter int DEPTH = 16, INPUT_BITS = 16, WEIGHT_BITS = 14) (
    input logic clock, reset,
    input logic [1023:0] loaded_tile,
    input logic tile_ready, has_room,
    input logic [31:0] output_base,
    output logic idle, computing,

    input logic [127:0] beat,
    input logic input_write, weight_write,
    input logic [8:0] parameter_write,
    input logic [INPUT_BITS-5:0] input_word,
    input logic [WEIGHT_BITS-1:0] weight_beat,
    input logic [6:0] parameter_group,

    output logic result_valid,
    output logic [31:0] result_address,
    output logic [15:0] result_lanes,
    output logic [127:0] result
);
  `include "engine_map.svh"
  localparam int BANK_BITS = $clog2(DEPTH), STEP_BITS = WEIGHT_BITS - BANK_BITS, LAST = 10, ROW = 16 * 9;

  logic [1023:0] tile;
  wire depthwise = tile[32*D_MODE+M_DEPTHWISE], is_unsigned = tile[32*D_MODE+M_UNSIGNED];
  wire half = tile[32*D_MODE+M_WEIGHT_HALF];

  logic start, walking, first, gives_result;
  logic signed [23:0] y, x;
  logic [STEP_BITS-1:0] weight_step;
  logic [5:0] group;
  logic [31:0] address;
  logic [15:0] lanes;
  sequencer #(.DEPTH(DEPTH), .STEP_BITS(STEP_BITS)) sequencer (.advance(computing), .*);

  // What travels beside a step, by stage.
  logic [LAST:1] valid, giving;
  logic [4:1] firsts;
  logic [6*5-1:0] groups;
  logic [48*LAST-1:0] targets;
  assign computing = walking && has_room;
  assign idle = !start && !walking && valid == 0;
  assign result_valid = giving[LAST];
  assign {result_address, result_lanes} = targets[48*(LAST-1)+:48];

  always_ff @(posedge clock) begin
    start <= idle && tile_ready;
    if (idle && tile_ready) tile <= loaded_tile;
    valid <= {valid[LAST-1:1], computing};
    giving <= {giving[LAST-1:1], computing && gives_result};
    firsts <= {firsts[3:1], first};
    groups <= {groups[6*4-1:0], group};
    targets <= {targets[48*(LAST-1)-1:0], address, lanes};
    if (reset) {start, valid, giving} <= '0;
  end

  localparam int TAPS = DEPTH >= 9 ? 9 : 3;
  logic [TAPS*ROW-1:0] window;  // three rows of this column, then of the two before it
  for (genvar k = 0; k < 3; k++) begin : g_port
    input_port #(.INPUT_BITS(INPUT_BITS)) port (
        .place(tile[32*D_PLACE+:INPUT_BITS]),
        .y(y + (k == 0 ? 24'd0 : tile[32*D_Y_TAP+:24] << (k / 2))),
        .y_limit(tile[32*D_Y_LIMIT+:24]),
        .x_limit(tile[32*D_X_LIMIT+:24]),
        .zero(tile[32*D_ZEROS+:8]),
        .values(window[ROW*k+:ROW]),
        .*
    );
  end

  if (TAPS == 9) begin : g_sliding
    logic [6*ROW-1:0] earlier[64];
    always_ff @(posedge clock) if (valid[2]) earlier[groups[6+:6]] <= window[6*ROW-1:0];
    assign window[9*ROW-1:3*ROW] = tile[32*D_MODE+M_SLIDING] ? earlier[groups[6+:6]] : '0;
  end

  logic [DEPTH*128-1:0] weights;  // by product, then by lane
  for (genvar k = 0; k < DEPTH; k++) begin : g_weights
    logic [127:0] bank[2**STEP_BITS], word;
    always_ff @(posedge clock) begin
      if (weight_write && weight_beat[BANK_BITS-1:0] == k) bank[weight_beat[WEIGHT_BITS-1:BANK_BITS]] <= beat;
      word <= bank[weight_step];
      weights[128*k+:128] <= word;
    end
  end

  logic [PARAMETER_BEATS*128-1:0] parameters;  // The biases are for stage 4, and the rest for stage 5.
  for (genvar k = 0; k < PARAMETER_BEATS; k++) begin : g_parameters
    logic [127:0] bank[128];
    always_ff @(posedge clock) if (parameter_write[k]) bank[parameter_group] <= beat;
    assign parameters[128*k+:128] = bank[{half, groups[6*(k<4?3 : 4)+:6]}];
  end

  for (genvar n = 0; n < 16; n++) begin : g_lane
    logic [DEPTH*9-1:0] own_values;
    logic [DEPTH*8-1:0] own_weights;
    logic [31:0] sum;
    for (genvar k = 0; k < DEPTH; k++) begin : g_operand
      assign own_values[9*k+:9]  = !depthwise ? window[9*k+:9] : k < TAPS ? window[ROW*(k%TAPS)+9*n+:9] : '0;
      assign own_weights[8*k+:8] = weights[128*k+8*n+:8];
    end
    lane #(.DEPTH(DEPTH)) lane (
        .values(own_values), .weights(own_weights), .zero(tile[32*D_ZEROS+8+:8]),
        .adding(valid[4]), .first(firsts[4]), .bias(parameters[32*n+:32]), .*
    );
    requantizer requantizer (
        .multiplier(parameters[512+32*n+:32]), .shift(parameters[1024+8*n+:8]),
        .rounding(tile[32*D_MODE+M_ROUNDING+:2]), .zero(tile[32*D_ZEROS+16+:10]),
        .lowest(tile[32*D_LIMITS+:10]), .highest(tile[32*D_LIMITS+16+:10]), .value(result[8*n+:8]), .*
    );
  end
endmodule
