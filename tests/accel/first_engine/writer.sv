// Takes up to 16 bytes a cycle for any address, gathers them into beats, and neighbouring beats into bursts.
module writer (
    input logic clock, reset,
    input logic result_valid,
    input logic [31:0] result_address,
    input logic [15:0] result_lanes,
    input logic [127:0] result,
    input logic flush,  // No more results will come.
    output logic has_room, idle,

    output logic [31:0] m_axi_awaddr,
    output logic [7:0] m_axi_awlen,
    output logic [127:0] m_axi_wdata,
    output logic [15:0] m_axi_wstrb,
    output logic m_axi_awvalid, m_axi_wvalid, m_axi_wlast,
    input logic m_axi_awready, m_axi_wready, m_axi_bvalid
);
  logic [6:0] results, beats;
  logic [5:0] addresses;
  logic [7:0] unanswered, unsent;  // bursts
  logic [31:0] address;
  logic [15:0] lanes;
  logic [127:0] bytes;

  // A result that straddles two beats is taken as two pieces.
  logic second_piece;
  wire [31:0] strobes = 32'(lanes) << address[3:0];
  wire [127:0] rotated = 128'(({bytes, bytes} << {address[3:0], 3'b0}) >> 128);
  wire [27:0] word = address[31:4] + 28'(second_piece);
  wire [15:0] piece = second_piece ? strobes[31:16] : strobes[15:0];
  wire may_push = beats < 64 && addresses < 32 && unanswered < 255;
  wire taking = results != 0 && may_push, whole = second_piece || strobes[31:16] == 0;

  // The open beat is held until a piece for another one shows whether its burst goes on.
  logic is_open;
  logic [27:0] open_word;
  logic [15:0] open_strobes;
  logic [127:0] open_bytes;
  logic [3:0] beats_before;
  wire merging = is_open && word == open_word;
  wire pushing = is_open && (taking ? !merging : flush && results == 0 && may_push);
  wire closing = pushing && !(taking && word == open_word + 1'b1 && word[3:0] != 0);

  always_ff @(posedge clock) begin
    if (pushing) {is_open, beats_before} <= {1'b0, closing ? 4'd0 : beats_before + 4'd1};
    if (taking) begin
      {is_open, open_word, second_piece} <= {1'b1, word, !whole};
      open_strobes <= piece | (merging ? open_strobes : 0);
      for (int k = 0; k < 16; k++) if (piece[k]) open_bytes[8*k+:8] <= rotated[8*k+:8];
    end
    unanswered <= unanswered + 8'(closing) - 8'(m_axi_bvalid);
    unsent <= unsent + 8'(closing) - 8'(m_axi_wvalid && m_axi_wready && m_axi_wlast);
    if (reset) {is_open, second_piece, beats_before, unanswered, unsent} <= '0;
  end

  fifo #(.WIDTH(176), .BITS(6)) result_queue (
      .push(result_valid), .data({result_address, result_lanes, result}),
      .pop(taking && whole), .head({address, lanes, bytes}), .count(results), .*
  );
  fifo #(.WIDTH(145), .BITS(6)) beat_queue (
      .push(pushing), .data({closing, open_strobes, open_bytes}),
      .pop(m_axi_wvalid && m_axi_wready), .head({m_axi_wlast, m_axi_wstrb, m_axi_wdata}), .count(beats), .*
  );
  fifo #(.WIDTH(32), .BITS(5)) address_queue (
      .push(closing), .data({open_word - 28'(beats_before), beats_before}),
      .pop(m_axi_awvalid && m_axi_awready), .head({m_axi_awaddr[31:4], m_axi_awlen[3:0]}), .count(addresses), .*
  );

  assign {m_axi_awaddr[3:0], m_axi_awlen[7:4]} = '0;
  assign m_axi_awvalid = addresses != 0;
  assign m_axi_wvalid = unsent != 0;
  assign has_room = results < 48;  // The rest is for what is in the pipeline.
  assign idle = results == 0 && !is_open && unanswered == 0;
endmodule
