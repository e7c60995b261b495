// Walks a tile: rows, columns, groups of 16 output channels, and then the steps of one sum. A step a cycle.
// Places in the input are byte offsets from the tile's first loaded byte; outside their limits lies padding.
module sequencer #(parameter int DEPTH = 16, STEP_BITS = 10) (
    input logic clock, reset, start, advance,
    /* verilator lint_off UNUSEDSIGNAL */  // Each part reads only its own fields.
    input logic [1023:0] tile,
    /* verilator lint_on UNUSEDSIGNAL */
    input logic [31:0] output_base,
    output logic walking,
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

  logic [15:0] row, column, tap_column, chunk, step;
  logic [23:0] row_y, column_x, group_x, tap_x;
  logic [31:0] row_address, column_address;
  logic [1:0] columns_missing;  // from a sliding window
  wire [10:0] channels_left = `FIELD(D_CHANNELS, 11) - {1'b0, group, 4'b0};

  wire last_chunk = chunk + 1'b1 == `FIELD(D_CHUNKS, 16);
  wire last_tap_column = last_chunk && tap_column + 1'b1 == `FIELD(D_TAP_COLUMNS, 16);
  wire last_step = step + 1'b1 == `FIELD(D_STEPS, 16);
  wire last_group = last_step && channels_left <= 16;
  wire last_column = last_group && column + 1'b1 == `FIELD(D_COLUMNS, 16);
  wire last_row = last_column && row + 1'b1 == `FIELD(D_ROWS, 16);
  wire new_row = start || last_column, new_column = start || last_group, new_sum = start || last_step;

  // Each loop starts from the next value of the loop around it. A depthwise step reads three rows at once.
  wire [23:0] y_tap = `FIELD(D_Y_TAP, 24);
  wire [23:0] next_row_y = start ? `FIELD(D_Y_START, 24) : row_y + (last_column ? `FIELD(D_Y_STEP, 24) : 0);
  wire [23:0] next_column_x = new_row ? `FIELD(D_X_START, 24) : column_x + (last_group ? `FIELD(D_X_STEP, 24) : 0);
  wire [23:0] next_group_x = new_column ? next_column_x : group_x + (last_step && depthwise ? 24'd16 : 0);
  wire [23:0] next_tap_x = new_sum || last_tap_column ? next_group_x : tap_x + (last_chunk ? `FIELD(D_X_TAP, 24) : 0);
  wire [31:0] next_row_address = start ? output_base + `FIELD(D_OUTPUT, 32) : row_address + `FIELD(D_OUTPUT_ROW, 32);

  assign first = step == 0;
  assign gives_result = last_step && columns_missing == 0;
  assign address = column_address + {22'b0, group, 4'b0};
  assign lanes = ~(16'hffff << channels_left);

  always_ff @(posedge clock) begin
    if (start || advance) begin
      walking <= start || !last_row;
      {row_y, column_x, group_x, tap_x} <= {next_row_y, next_column_x, next_group_x, next_tap_x};
      x <= start || last_chunk ? next_tap_x : x + 24'(DEPTH);
      if (new_sum) y <= next_row_y;
      else if (last_tap_column) y <= y + y_tap + (depthwise ? y_tap << 1 : 0);
      chunk <= start || last_chunk ? 0 : chunk + 1;
      tap_column <= start || last_tap_column ? 0 : tap_column + 16'(last_chunk);
      step <= new_sum ? 0 : step + 1;
      group <= new_column ? 0 : group + 6'(last_step);
      column <= new_row ? 0 : column + 16'(last_group);
      row <= start ? 0 : row + 16'(last_column);
      weight_step <= new_column ? {tile[32*D_MODE+M_WEIGHT_HALF], {(STEP_BITS - 1) {1'b0}}} : weight_step + 1;
      if (new_row) begin
        {row_address, column_address} <= {2{next_row_address}};
        columns_missing <= sliding ? 2 : 0;
      end else if (last_group && columns_missing == 0) begin
        column_address  <= column_address + `FIELD(D_OUTPUT_COLUMN, 32);
        columns_missing <= sliding ? tile[32*D_MODE+M_STRIDE+:2] - 2'd1 : 0;
      end else if (last_group) columns_missing <= columns_missing - 1;
    end
    if (reset) walking <= 0;
  end
  `undef FIELD
endmodule
