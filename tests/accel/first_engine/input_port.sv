// A copy of the input buffer. It gives 16 values from any byte, two cycles later, less the zero point; padding is 0.
module input_port #(parameter int INPUT_BITS = 16) (
    input logic clock,
    input logic input_write,
    input logic [INPUT_BITS-5:0] input_word,
    input logic [127:0] beat,

    input logic [INPUT_BITS-1:0] place,
    input logic signed [23:0] y, x, y_limit, x_limit,
    input logic is_unsigned,
    input logic [7:0] zero,
    output logic [16*9-1:0] values
);
  // Even and odd words lie apart, so that a word and the next can be read at once.
  logic [127:0] even[2**(INPUT_BITS-5)], odd[2**(INPUT_BITS-5)];
  logic [127:0] even_word, odd_word;
  logic [4:0] offset;
  logic [15:0] present;
  wire [INPUT_BITS-1:0] address = place + y[INPUT_BITS-1:0] + x[INPUT_BITS-1:0];
  wire [INPUT_BITS-6:0] pair = address[INPUT_BITS-1:5], even_pair = pair + (INPUT_BITS - 5)'(address[4]);

  function automatic logic [15:0] lowest(input logic signed [23:0] count);
    lowest = count < 0 ? 16'h0 : count > 15 ? 16'hffff : ~(16'hffff << count[3:0]);
  endfunction

  always_ff @(posedge clock) begin
    if (input_write && !input_word[0]) even[input_word[INPUT_BITS-5:1]] <= beat;
    if (input_write && input_word[0]) odd[input_word[INPUT_BITS-5:1]] <= beat;
    even_word <= even[even_pair];
    odd_word <= odd[pair];
    offset <= address[4:0];
    present <= y >= 0 && y < y_limit ? lowest(x_limit - x) & ~lowest(-x) : 0;
  end

  wire [255:0] in_order = offset[4] ? {even_word, odd_word} : {odd_word, even_word};
  wire [127:0] bytes = 128'(in_order >> {offset[3:0], 3'b0});
  wire [8:0] wide_zero = {!is_unsigned && zero[7], zero};
  always_ff @(posedge clock)
    for (int k = 0; k < 16; k++)
      values[9*k+:9] <= present[k] ? {!is_unsigned && bytes[8*k+7], bytes[8*k+:8]} - wide_zero : 0;
endmodule
