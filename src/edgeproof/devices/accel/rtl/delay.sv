// A value, so many cycles later.
module delay #(parameter int WIDTH = 8, CYCLES = 2) (
    input logic clock,
    input logic [WIDTH-1:0] now,
    output logic [WIDTH-1:0] later
);
  for (genvar k = 0; k < CYCLES; k++) begin : g_stage
    logic [WIDTH-1:0] held;
    if (k == 0) begin : g_first
      always_ff @(posedge clock) held <= now;
    end else begin : g_next
      always_ff @(posedge clock) held <= g_stage[k-1].held;
    end
  end
  assign later = g_stage[CYCLES-1].held;
endmodule
