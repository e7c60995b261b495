// An int8 engine for convolutions, pooling and ADD. A job is a list of tiles in memory. The loader fetches their weights
// and inputs into the buffers, as far ahead of the tile that is being computed as each tile allows.
module engine #(
    parameter int MACS = 256,             // 64, 128 or 256: 16 output channels by MACS / 16 products
    parameter int INPUT_BUFFER = 65536,   // bytes, a power of two
    parameter int WEIGHT_BUFFER = 262144  // likewise
) (
    input logic aclk, aresetn,
    output logic irq,

    input logic [7:0] s_axil_awaddr, s_axil_araddr,
    input logic [31:0] s_axil_wdata,
    input logic [3:0] s_axil_wstrb,
    input logic s_axil_awvalid, s_axil_wvalid, s_axil_bready, s_axil_arvalid, s_axil_rready,
    output logic s_axil_awready, s_axil_wready, s_axil_bvalid, s_axil_arready, s_axil_rvalid,
    output logic [1:0] s_axil_bresp, s_axil_rresp,
    output logic [31:0] s_axil_rdata,

    output logic [39:0] m_axi_araddr, m_axi_awaddr,
    output logic [7:0] m_axi_arlen, m_axi_awlen,
    output logic [2:0] m_axi_arsize, m_axi_awsize,
    output logic [1:0] m_axi_arburst, m_axi_awburst,
    output logic [3:0] m_axi_arcache, m_axi_awcache,
    output logic [2:0] m_axi_arprot, m_axi_awprot,
    output logic m_axi_arvalid, m_axi_rready, m_axi_awvalid, m_axi_wvalid, m_axi_wlast, m_axi_bready,
    output logic [127:0] m_axi_wdata,
    output logic [15:0] m_axi_wstrb,
    input logic m_axi_arready, m_axi_rvalid, m_axi_rlast, m_axi_awready, m_axi_wready, m_axi_bvalid,
    input logic [1:0] m_axi_rresp, m_axi_bresp,
    input logic [127:0] m_axi_rdata
);
  localparam int DEPTH = MACS / 16;
  localparam int INPUT_BITS = $clog2(INPUT_BUFFER), WEIGHT_BITS = $clog2(WEIGHT_BUFFER / 16);

  wire clock = aclk, reset = !aresetn;
  logic start, stopping, loader_idle, compute_idle, writer_idle, has_room;
  logic computing, load_wait, store_wait;
  logic [31:0] program_base, tiles, input_base, output_base, log_base, cycles, load_wait_cycles, store_wait_cycles;
  logic [31:0] computed, written;  // tiles of this job
  logic chained;

  // Incrementing bursts of whole beats, to normal uncached memory, as a non-secure master.
  assign m_axi_awaddr[39:32] = m_axi_araddr[39:32];
  assign {m_axi_arsize, m_axi_arburst, m_axi_arcache, m_axi_arprot} = {3'd4, 2'b01, 4'b0011, 3'b010};
  assign {m_axi_awsize, m_axi_awburst, m_axi_awcache, m_axi_awprot} = {3'd4, 2'b01, 4'b0011, 3'b010};
  assign {m_axi_rready, m_axi_bready} = 2'b11;

  registers #(.MACS(MACS), .INPUT_BUFFER(INPUT_BUFFER), .WEIGHT_BUFFER(WEIGHT_BUFFER)) registers (
      .high(m_axi_araddr[39:32]),
      .idle(loader_idle && compute_idle && writer_idle),
      .beat_read(m_axi_rvalid),
      .beat_written(m_axi_wvalid && m_axi_wready),
      .read_error(m_axi_rvalid && m_axi_rresp >= 2),
      .write_error(m_axi_bvalid && m_axi_bresp >= 2),
      .*
  );

  logic [1279:0] next_tile;
  logic tile_ready, tile_taken, input_write, weight_write;
  logic [8:0] parameter_write;
  logic [INPUT_BITS-5:0] input_word;
  logic [WEIGHT_BITS-1:0] weight_beat;
  logic [6:0] parameter_group;
  logic [127:0] beat;
  loader #(.DEPTH(DEPTH), .INPUT_BITS(INPUT_BITS), .WEIGHT_BITS(WEIGHT_BITS)) loader (
      .idle(loader_idle), .m_axi_araddr(m_axi_araddr[31:0]), .*
  );

  logic result_valid, result_is_log;
  logic [31:0] result_address;
  logic [15:0] result_lanes;
  logic [127:0] result;
  compute #(.DEPTH(DEPTH), .INPUT_BITS(INPUT_BITS), .WEIGHT_BITS(WEIGHT_BITS)) compute (
      .reset(reset || stopping), .idle(compute_idle), .more_tiles(!loader_idle), .*
  );

  writer writer (.idle(writer_idle), .flush(compute_idle && loader_idle), .m_axi_awaddr(m_axi_awaddr[31:0]), .*);
endmodule
