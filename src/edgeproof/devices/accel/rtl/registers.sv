// The AXI4-Lite registers, and the life of a job: it runs while SUBMITTED differs from DONE.
module registers #(parameter int MACS = 256, INPUT_BUFFER = 65536, WEIGHT_BUFFER = 262144) (
    input logic clock, reset,
    output logic irq,

    /* verilator lint_off UNUSEDSIGNAL */  // Registers are whole words.
    input logic [7:0] s_axil_awaddr, s_axil_araddr,
    /* verilator lint_on UNUSEDSIGNAL */
    input logic [31:0] s_axil_wdata,
    input logic [3:0] s_axil_wstrb,
    input logic s_axil_awvalid, s_axil_wvalid, s_axil_bready, s_axil_arvalid, s_axil_rready,
    output logic s_axil_awready, s_axil_wready, s_axil_bvalid, s_axil_arready, s_axil_rvalid,
    output logic [1:0] s_axil_bresp, s_axil_rresp,
    output logic [31:0] s_axil_rdata,

    output logic start, stopping,
    output logic [31:0] program_base, tiles, input_base, output_base, log_base,
    output logic [31:0] cycles, load_wait_cycles, store_wait_cycles,
    output logic [7:0] high,
    input logic idle, computing, load_wait, store_wait, beat_read, beat_written, read_error, write_error
);
  `include "engine_map.svh"
  localparam logic [31:0] ID = 32'h45504531, VERSION = 1;  // "EPE1"
  localparam logic [31:0] FEATURES = 32'h45500001;  // "EP", and chains

  logic [31:0] submitted, done, aborted, acknowledged;
  logic [31:0] computing_cycles, beats_read, beats_written;
  logic [2:0] error;
  logic running, irq_enable;

  wire writing = s_axil_awvalid && s_axil_wvalid && !s_axil_bvalid;
  assign {s_axil_awready, s_axil_wready} = {2{writing}};
  assign s_axil_arready = !s_axil_rvalid;
  assign s_axil_rresp = 0;

  always_ff @(posedge clock) begin
    if (s_axil_bready) s_axil_bvalid <= 0;
    if (writing) {s_axil_bvalid, s_axil_bresp} <= {1'b1, &s_axil_wstrb ? 2'b00 : 2'b10};
    if (writing && &s_axil_wstrb)
      case (s_axil_awaddr[7:2])
        R_LOG: log_base <= s_axil_wdata;
        R_PROGRAM: program_base <= s_axil_wdata;
        R_TILES: tiles <= s_axil_wdata;
        R_INPUT: input_base <= s_axil_wdata;
        R_OUTPUT: output_base <= s_axil_wdata;
        R_HIGH: high <= s_axil_wdata[7:0];
        R_IRQ_ENABLE: irq_enable <= s_axil_wdata[0];
        R_ACKNOWLEDGED: acknowledged <= s_axil_wdata;
        R_ABORTED: aborted <= s_axil_wdata;
        R_SUBMITTED: submitted <= s_axil_wdata;
        default: ;
      endcase
    if (reset) {s_axil_bvalid, irq_enable, acknowledged, aborted, submitted, tiles} <= '0;
  end

  always_ff @(posedge clock) begin
    if (s_axil_rready) s_axil_rvalid <= 0;
    if (s_axil_arvalid && s_axil_arready) begin
      s_axil_rvalid <= 1;
      case (s_axil_araddr[7:2])
        R_ID: s_axil_rdata <= ID;
        R_VERSION: s_axil_rdata <= VERSION;
        R_MACS: s_axil_rdata <= MACS;
        R_INPUT_BUFFER: s_axil_rdata <= INPUT_BUFFER;
        R_WEIGHT_BUFFER: s_axil_rdata <= WEIGHT_BUFFER;
        R_FEATURES: s_axil_rdata <= FEATURES;
        R_SUBMITTED: s_axil_rdata <= submitted;
        R_CYCLES: s_axil_rdata <= cycles;
        R_COMPUTING: s_axil_rdata <= computing_cycles;
        R_LOAD_WAIT: s_axil_rdata <= load_wait_cycles;
        R_STORE_WAIT: s_axil_rdata <= store_wait_cycles;
        R_BEATS_READ: s_axil_rdata <= beats_read;
        R_BEATS_WRITTEN: s_axil_rdata <= beats_written;
        R_ERROR: s_axil_rdata <= {29'b0, error};
        R_DONE: s_axil_rdata <= done;
        default: s_axil_rdata <= 0;
      endcase
    end
    if (reset) s_axil_rvalid <= 0;
  end

  // After an error no new work starts, and the job ends when the bus is quiet.
  always_ff @(posedge clock) begin
    irq <= irq_enable && done != acknowledged;
    start <= !running && !start && submitted != done;
    stopping <= running && error != 0 && !idle;
    if (start) begin
      running <= 1;
      {error, cycles, computing_cycles, load_wait_cycles, store_wait_cycles, beats_read, beats_written} <= '0;
    end else if (running) begin
      error <= error | {aborted == submitted, write_error, read_error};
      cycles <= cycles + 1;
      computing_cycles <= computing_cycles + 32'(computing);
      load_wait_cycles <= load_wait_cycles + 32'(load_wait);
      store_wait_cycles <= store_wait_cycles + 32'(store_wait && !load_wait);
      beats_read <= beats_read + 32'(beat_read);
      beats_written <= beats_written + 32'(beat_written);
      if (idle) {running, done} <= {1'b0, submitted};
    end
    if (reset) {start, stopping, running, done, error, irq} <= '0;
  end
endmodule
