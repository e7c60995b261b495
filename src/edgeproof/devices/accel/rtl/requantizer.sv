// From a sum to an output value, in seven cycles. Every rule is one addition to the 64-bit product, and one shift.
module requantizer (
    input logic clock,
    input logic [31:0] sum,
    input logic [30:0] multiplier,
    input logic signed [7:0] shift,
    input logic [1:0] rounding,  // one cycle after the sum
    input logic signed [9:0] zero,  // five
    input logic signed [9:0] lowest, highest,  // six
    output logic [7:0] value
);
  // TWICE rounds the upper half of the product, and CUT drops the lower half; then both shift with ties away from zero.
  localparam logic [1:0] TWICE = 0, CUT = 1, ONCE_AWAY = 3;  // and 2 rounds once, with ties upward

  logic [31:0] raised;
  logic [30:0] factor;
  logic [4:0] right_1, right_2, right_3, right_4;
  // The product is made of four that each fit one DSP.
  wire signed [17:0] sum_low = {1'b0, raised[16:0]}, factor_low = {1'b0, factor[16:0]};
  wire signed [14:0] sum_high = raised[31:17], factor_high = {1'b0, factor[30:17]};
  logic [33:0] lows;
  logic signed [32:0] crossed, other_crossed;
  logic signed [29:0] highs;
  logic signed [33:0] middle;
  logic [63:0] bump, outer;
  logic signed [32:0] upper;
  logic signed [31:0] scaled;
  logic signed [10:0] level;

  // Half of the last shift, or the largest number below that.
  wire [63:0] half = 64'd1 << 30 << right_1, below_half = ~({64{1'b1}} << 30 << right_1);
  wire negative = raised[31], too_far = scaled[30:9] != {22{scaled[31]}};
  wire signed [10:0] near = !too_far ? 11'(scaled) : scaled[31] ? -11'sd512 : 11'sd511;

  always_ff @(posedge clock) begin
    raised <= shift[7] ? sum : sum << shift[4:0];
    factor <= multiplier;
    {right_1, right_2, right_3, right_4} <= {shift < 0 ? -shift[4:0] : 5'd0, right_1, right_2, right_3};

    lows <= 34'(sum_low) * 34'(factor_low);
    crossed <= sum_low * factor_high;
    other_crossed <= sum_high * factor_low;
    highs <= sum_high * factor_high;
    if (rounding == TWICE || rounding == CUT)
      bump <= {negative ? below_half[63:31] : half[63:31], rounding == TWICE, 30'b0};
    else bump <= negative && rounding == ONCE_AWAY ? below_half : half;

    outer <= {highs, lows} + bump;
    middle <= 34'(crossed) + 34'(other_crossed);

    upper <= 33'((outer + {{13{middle[33]}}, middle, 17'b0}) >> 31);
    scaled <= 32'(upper >>> right_4);
    level <= near + 11'(zero);
    value <= level < 11'(lowest) ? lowest[7:0] : level > 11'(highest) ? highest[7:0] : level[7:0];
  end
endmodule
