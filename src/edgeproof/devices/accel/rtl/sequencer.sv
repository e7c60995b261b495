// Walks a tile: rows, columns, groups of 16 output channels, and then the steps of one sum. A step a cycle.
// Places in the input are byte offsets from the tile's first loaded byte; outside their limits lies padding.
module sequencer #(parameter int DEPTH = 16, STEP_BITS = 10) (
    input logic clock, reset, begins, advance,
    /* verilator lint_off UNUSEDSIGNAL */  // Each part reads only its own fields.
    input logic [1279:0] tile,
    /* verilator lint_on UNUSEDSIGNAL */
    input logic [31:0] output_base,
    output logic walking, at_end,
    output logic signed [23:0] y, x,
    output logic [STEP_BITS-1:0] weight_step,
    output logic [5:0] group,
    output logic first, gives_result,
    output logic [31:0] address,
    output logic [15:0] lanes
);
  `include "engine_map.svh"
  `define FIELD(name, bits) tile[32*name+:bits]
  wire depthwise = tile[32*D_MODE+M_DEPTHWISE], sliding = tile[32*D_MODE+M_SLIDING];
  wire three_rows = tile[32*D_MODE+M_THREE_ROWS], shared = tile[32*D_MODE+M_SHARED];

  logic [23:0] row_y, column_x, group_x, tap_x, y_tap;
  logic [31:0] row_address, column_address;
  logic [10:0] channels_left;
  logic [1:0] columns_missing;  // from a sliding window

  // Each says that its loop is in its last turn. `ends_` says so of the loops within it too.
  logic last_chunk, last_tap_column, last_step, last_group, last_column, last_row;
  wire ends_taps = last_chunk && last_tap_column, ends_pixel = last_step && last_group;
  wire ends_row = ends_pixel && last_column;
  assign at_end = ends_row && last_row;
  loop chunks (.restart(begins), .turns(`FIELD(D_CHUNKS, 16)), .last(last_chunk), .*);
  loop tap_columns (
      .restart(begins), .advance(advance && last_chunk), .turns(`FIELD(D_TAP_COLUMNS, 16)), .last(last_tap_column), .*
  );
  loop steps (.restart(begins), .turns(`FIELD(D_STEPS, 16)), .last(last_step), .*);
  loop columns (.restart(begins), .advance(advance && ends_pixel), .turns(`FIELD(D_COLUMNS, 16)), .last(last_column), .*);
  loop rows (.restart(begins), .advance(advance && ends_row), .turns(`FIELD(D_ROWS, 16)), .last(last_row), .*);
  wire new_row = begins || ends_row, new_column = begins || ends_pixel, new_sum = begins || last_step;
  wire new_taps = new_sum || ends_taps, new_chunks = begins || last_chunk;

  // Each loop starts from the next value of the loop around it.
  wire [23:0] next_row_y = begins ? `FIELD(D_Y_START, 24) : ends_row ? row_y + `FIELD(D_Y_STEP, 24) : row_y;
  wire [23:0] next_column_x = new_row ? `FIELD(D_X_START, 24) : column_x + `FIELD(D_X_STEP, 24);
  wire [23:0] next_group_x = new_column ? next_column_x : last_step && depthwise ? group_x + 24'd16 : group_x;
  wire [23:0] next_tap_x = new_taps ? next_group_x : tap_x + `FIELD(D_X_TAP, 24);
  wire [31:0] next_row_address = begins ? output_base + `FIELD(D_OUTPUT, 32) : row_address + `FIELD(D_OUTPUT_ROW, 32);

  assign gives_result = last_step && columns_missing == 0;
  assign lanes = ~(16'hffff << channels_left);

  always_ff @(posedge clock) begin
    if (begins) y_tap <= `FIELD(D_Y_TAP, 24) + (depthwise || three_rows ? `FIELD(D_Y_TAP, 24) << 1 : 0);
    if (begins || advance) begin
      {walking, first, row_y, group_x} <= {begins || !at_end, new_sum, next_row_y, next_group_x};
      if (new_column) column_x <= next_column_x;
      if (new_chunks) tap_x <= next_tap_x;
      x <= new_chunks ? next_tap_x : x + (three_rows ? 24'(DEPTH / 3) : 24'(DEPTH));
      if (new_taps) y <= new_sum ? next_row_y : y + y_tap;
      weight_step <= new_column || (last_step && shared) ? `FIELD(D_WEIGHT_PLACE, STEP_BITS) : weight_step + 1;
      if (new_column) {group, channels_left, last_group} <= {6'd0, `FIELD(D_CHANNELS, 11), `FIELD(D_CHANNELS, 11) <= 16};
      else if (last_step) {group, channels_left, last_group} <= {group + 6'd1, channels_left - 11'd16, channels_left <= 32};
      if (new_row) begin
        {row_address, column_address, address} <= {3{next_row_address}};
        columns_missing <= sliding ? 2 : 0;
      end else if (ends_pixel && columns_missing == 0) begin
        {column_address, address} <= {2{column_address + `FIELD(D_OUTPUT_COLUMN, 32)}};
        columns_missing <= sliding ? tile[32*D_MODE+M_STRIDE+:2] - 2'd1 : 0;
      end else if (ends_pixel) {address, columns_missing} <= {column_address, columns_missing - 2'd1};
      else if (last_step) address <= address + 16;
    end
    if (reset) walking <= 0;
  end
  `undef FIELD
endmodule
