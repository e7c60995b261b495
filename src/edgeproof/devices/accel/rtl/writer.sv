// Takes up to 16 bytes a cycle for any address, gathers them into beats, and neighbouring beats into bursts.
// A tile's log entry comes after its results, so the answer to that burst says that the tile is written.
module writer (
    input logic clock, reset, start,
    input logic result_valid, result_is_log,
    input logic [31:0] result_address,
    input logic [15:0] result_lanes,
    input logic [127:0] result,
    input logic flush,  // No more results will come.
    output logic has_room, idle,
    output logic [31:0] written,

    output logic [31:0] m_axi_awaddr,
    output logic [7:0] m_axi_awlen,
    output logic [127:0] m_axi_wdata,
    output logic [15:0] m_axi_wstrb,
    output logic m_axi_awvalid, m_axi_wvalid, m_axi_wlast,
    input logic m_axi_awready, m_axi_wready, m_axi_bvalid
);
  logic [6:0] results, beats, unanswered;
  logic [5:0] addresses;
  logic [6:0] unsent;  // bursts

  // Before the queue: each result is turned to its place in a beat, and compared with the one before it.
  logic aligned, aligned_is_log;
  logic [27:0] aligned_word, previous_word, after_previous;
  logic [31:0] aligned_strobes;
  logic [127:0] rotated;
  wire straddles = aligned_strobes[31:16] != 0;
  always_ff @(posedge clock) begin
    {aligned, aligned_is_log, aligned_word} <= {result_valid && !reset, result_is_log, result_address[31:4]};
    aligned_strobes <= 32'(result_lanes) << result_address[3:0];
    rotated <= 128'(({result, result} << {result_address[3:0], 3'b0}) >> 128);
    if (aligned) previous_word <= straddles ? aligned_word + 28'd1 : aligned_word;
    if (aligned) after_previous <= straddles ? aligned_word + 28'd2 : aligned_word + 28'd1;
  end

  // A result that straddles two beats is taken as two pieces.
  logic is_log, has_two, in_same_word, in_next_word, second_piece, may_push;
  logic [27:0] word;
  logic [31:0] strobes, opened;
  logic [127:0] bytes;
  wire [15:0] piece = second_piece ? strobes[31:16] : strobes[15:0];
  wire taking = results != 0 && may_push, whole = second_piece || !has_two;

  // The open beat is held until a piece for another one shows whether its burst goes on.
  logic is_open, open_is_log, answers_log;
  logic [27:0] open_word;
  logic [15:0] open_strobes;
  logic [127:0] open_bytes;
  logic [3:0] beats_before;
  wire merging = is_open && in_same_word && !second_piece;
  wire pushing = is_open && may_push && (results != 0 ? !merging : open_is_log || (flush && !aligned));
  wire goes_on = taking && (second_piece || in_next_word) && open_word[3:0] != 15 && !open_is_log;
  wire closing = pushing && !goes_on;

  always_ff @(posedge clock) begin
    if (pushing) {is_open, beats_before} <= {1'b0, closing ? 4'd0 : beats_before + 4'd1};
    if (taking) begin
      {is_open, open_is_log, open_word, second_piece} <= {1'b1, is_log, second_piece ? open_word + 28'd1 : word, !whole};
      open_strobes <= piece | (merging ? open_strobes : 0);
      for (int k = 0; k < 16; k++) if (piece[k]) open_bytes[8*k+:8] <= is_log && k >= 12 ? opened[8*(k%4)+:8] : bytes[8*k+:8];
      if (!merging) opened <= opened + 1;
    end
    unsent <= unsent + 7'(closing) - 7'(m_axi_wvalid && m_axi_wready && m_axi_wlast);
    if (m_axi_bvalid && answers_log) written <= written + 1;
    // These are a cycle late, so they leave room for that.
    may_push <= beats < 62 && addresses < 30 && unanswered < 62;
    has_room <= results < 42;  // The rest is for what is in the pipeline.
    if (start) {written, opened} <= {32'd0, 32'd1};
    if (reset) {is_open, second_piece, beats_before, unsent} <= '0;
  end

  fifo #(.WIDTH(192), .BITS(6)) result_queue (
      .push(aligned), .pop(taking && whole), .count(results),
      .data({aligned_is_log, straddles, aligned_word == previous_word, aligned_word == after_previous, aligned_word, aligned_strobes, rotated}),
      .head({is_log, has_two, in_same_word, in_next_word, word, strobes, bytes}), .*
  );
  fifo #(.WIDTH(145), .BITS(6)) beat_queue (
      .push(pushing), .data({closing, open_strobes, open_bytes}),
      .pop(m_axi_wvalid && m_axi_wready), .head({m_axi_wlast, m_axi_wstrb, m_axi_wdata}), .count(beats), .*
  );
  fifo #(.WIDTH(32), .BITS(5)) address_queue (
      .push(closing), .data({open_word[27:4], open_word[3:0] - beats_before, beats_before}),
      .pop(m_axi_awvalid && m_axi_awready), .head({m_axi_awaddr[31:4], m_axi_awlen[3:0]}), .count(addresses), .*
  );
  fifo #(.WIDTH(1), .BITS(6)) answer_queue (
      .push(closing), .data(open_is_log), .pop(m_axi_bvalid), .head(answers_log), .count(unanswered), .*
  );

  assign {m_axi_awaddr[3:0], m_axi_awlen[7:4]} = '0;
  assign m_axi_awvalid = addresses != 0;
  assign m_axi_wvalid = unsent != 0;
  assign idle = !aligned && results == 0 && !is_open && unanswered == 0;
endmodule
