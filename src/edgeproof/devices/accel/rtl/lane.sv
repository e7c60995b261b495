// One output channel: DEPTH products a cycle, and their running sum five cycles later. A comment says how many cycles
// after its operands each control signal comes.
module lane #(parameter int DEPTH = 16) (
    input logic clock,
    input logic [DEPTH*9-1:0] values,
    input logic [DEPTH*8-1:0] weights,
    input logic is_unsigned,
    input logic [7:0] zero,
    input logic [30:0] add_multiplier,  // 1
    input logic [25:0] add_bump_up, add_bump_down,  // 2
    input logic takes_largest, adds,  // 3, as are the next two
    input logic [3:0] add_shift,
    input logic [31:0] bias,
    input logic accumulates, first, keeps_largest,  // 4
    output logic [31:0] sum
);
  localparam int FOURS = DEPTH / 4;
  logic [DEPTH*9-1:0] left, right;
  logic [DEPTH*18-1:0] products;
  logic [FOURS*20-1:0] fours;
  logic [21:0] total;
  logic [7:0] largest;
  logic [31:0] step_sum, initial_sum;
  wire [8:0] wide_zero = {!is_unsigned && zero[7], zero};

  for (genvar k = 0; k < DEPTH; k++) begin : g_product
    wire signed [8:0] weight = left[9*k+:9], value = right[9*k+:9];
    always_ff @(posedge clock) begin
      left[9*k+:9] <= {!is_unsigned && weights[8*k+7], weights[8*k+:8]} - wide_zero;
      products[18*k+:18] <= weight * value;
    end
  end

  for (genvar k = 0; k < FOURS; k++) begin : g_four
    wire signed [17:0] a = products[72*k+:18], b = products[72*k+18+:18], c = products[72*k+36+:18], d = products[72*k+54+:18];
    always_ff @(posedge clock) fours[20*k+:20] <= 20'(a) + 20'(b) + 20'(c) + 20'(d);
  end

  always_comb begin
    total = 0;
    for (int k = 0; k < FOURS; k++) total = total + {{2{fours[20*k+19]}}, fours[20*k+:20]};
  end

  // Max pooling: the first three products are each a value from 0 to 255, or 0.
  wire [7:0] top = products[0+:8], middle = products[18+:8], bottom = products[36+:8];

  // ADD: the first value is raised by 19 bits. The second is scaled, with both of its roundings in one addition, and
  // takes the place of the bias.
  wire signed [8:0] operand = right[9+:9];
  logic signed [26:0] low_part, high_part;
  logic signed [40:0] scaled;
  logic negative;

  always_ff @(posedge clock) begin
    right <= values;

    low_part <= operand * $signed({1'b0, add_multiplier[15:0]});
    high_part <= operand * $signed({2'b0, add_multiplier[30:16]});
    negative <= operand[8];

    scaled <= (41'(high_part) <<< 16) + 41'(low_part) + $signed({15'b0, negative ? add_bump_down : add_bump_up});
    largest <= top >= middle && top >= bottom ? top : middle >= bottom ? middle : bottom;

    step_sum <= takes_largest ? 32'(largest) : adds ? {total[12:0], 19'b0} : {{10{total[21]}}, total};
    initial_sum <= adds ? 32'(scaled >>> 11 >>> add_shift) : bias;

    if (accumulates && !keeps_largest) sum <= (first ? initial_sum : sum) + step_sum;
    else if (accumulates && (first || step_sum[7:0] > sum[7:0])) sum <= step_sum;
  end
endmodule
