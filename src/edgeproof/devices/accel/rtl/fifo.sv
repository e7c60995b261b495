// The oldest entry is always on `head`. Its user never pushes into a full one.
module fifo #(parameter int WIDTH = 8, BITS = 5) (
    input logic clock, reset, push, pop,
    input logic [WIDTH-1:0] data,
    output logic [WIDTH-1:0] head,
    output logic [BITS:0] count
);
  logic [WIDTH-1:0] entries[2**BITS];
  logic [BITS-1:0] pushed, popped;
  assign head = entries[popped];

  always_ff @(posedge clock) begin
    if (push) entries[pushed] <= data;
    if (push) pushed <= pushed + 1;
    if (pop) popped <= popped + 1;
    if (push != pop) count <= push ? count + 1 : count - 1;
    if (reset) {pushed, popped, count} <= '0;
  end
endmodule
