// Counts the turns of a loop. `last` comes from a register, so that nested loops make no long path.
module loop (
    input logic clock, restart, advance,
    input logic [15:0] turns,
    output logic last
);
  logic [15:0] left;
  always_ff @(posedge clock)
    if (restart || (advance && last)) {left, last} <= {turns, turns == 1};
    else if (advance) {left, last} <= {left - 16'd1, left == 2};
endmodule
