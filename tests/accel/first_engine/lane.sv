// One output channel: DEPTH products a cycle, and their running sum three cycles later.
module lane #(parameter int DEPTH = 16) (
    input logic clock,
    input logic [DEPTH*9-1:0] values,
    input logic [DEPTH*8-1:0] weights,
    input logic is_unsigned,
    input logic [7:0] zero,
    input logic adding, first,  // two cycles after their operands, as is the bias
    input logic [31:0] bias,
    output logic [31:0] sum
);
  logic [DEPTH*18-1:0] products;
  logic [21:0] total, step_sum;
  wire [8:0] wide_zero = {!is_unsigned && zero[7], zero};

  for (genvar k = 0; k < DEPTH; k++) begin : g_product
    wire signed [8:0] weight = {!is_unsigned && weights[8*k+7], weights[8*k+:8]} - wide_zero, value = values[9*k+:9];
    always_ff @(posedge clock) products[18*k+:18] <= weight * value;
  end

  always_comb begin
    total = 0;
    for (int k = 0; k < DEPTH; k++) total = total + {{4{products[18*k+17]}}, products[18*k+:18]};
  end

  always_ff @(posedge clock) begin
    step_sum <= total;
    if (adding) sum <= (first ? bias : sum) + {{10{step_sum[21]}}, step_sum};
  end
endmodule
