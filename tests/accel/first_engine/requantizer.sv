// From a sum to an output value, in five cycles. Every rule is one addition to the 64-bit product, and one shift.
module requantizer (
    input logic clock,
    input logic [31:0] sum,
    input logic signed [31:0] multiplier,
    input logic signed [7:0] shift,
    input logic [1:0] rounding,
    input logic signed [9:0] zero, lowest, highest,
    output logic [7:0] value
);
  // TWICE rounds the upper half of the product, and CUT drops the lower half; then both shift with ties away from zero.
  localparam logic [1:0] TWICE = 0, CUT = 1, ONCE_AWAY = 3;  // and 2 rounds once, with ties upward

  logic signed [31:0] raised, factor, scaled;
  logic signed [63:0] product;
  logic signed [32:0] upper;
  logic [4:0] right_1, right_2, right_3;

  wire [63:0] half = 64'd1 << 30 << right_2, negative = 64'(product[63]);
  wire [63:0] bump = rounding == TWICE || rounding == CUT ?
      (right_2 == 0 ? 0 : half - (negative << 31)) | (64'(rounding == TWICE) << 30) :
      half - (rounding == ONCE_AWAY ? negative : 0);
  wire signed [10:0] near = scaled > 511 ? 11'sd511 : scaled < -512 ? -11'sd512 : 11'(scaled);
  wire signed [10:0] level = near + 11'(zero);

  always_ff @(posedge clock) begin
    raised <= shift > 0 ? sum << shift[4:0] : sum;
    factor <= multiplier;
    {right_1, right_2, right_3} <= {shift < 0 ? -shift[4:0] : 5'd0, right_1, right_2};
    product <= raised * factor;
    upper <= 33'((product + bump) >> 31);
    scaled <= 32'(upper >>> right_3);
    value <= level < 11'(lowest) ? lowest[7:0] : level > 11'(highest) ? highest[7:0] : level[7:0];
  end
endmodule
