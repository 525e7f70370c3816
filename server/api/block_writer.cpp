#include "server/api/block_writer.h"

#include <utility>

namespace tessera {

std::string BlockWriter::events(const Delta& delta) {
  std::string events;
  for (const ReplyPart& piece : delta.parts) {
    if (open_ && !piece.continues(block())) events += close_open_block(false);
    append_part(reply_.parts, piece);
    if (!std::exchange(open_, true)) events += open_block(piece);
    events += extend_block(piece);
    if (piece.kind == ReplyPart::Kind::kCall && !piece.unfinished)
      events += close_open_block(false);
  }
  if (open_ && delta.ending && !delta.within_call) events += close_open_block(delta.cut_off());
  reply_.calls = delta.calls;
  reply_.within_call = delta.within_call;
  reply_.ending = delta.ending;
  reply_.stop_string = delta.stop_string;
  return events;
}

std::string BlockWriter::close_open_block(bool cut_off) {
  open_ = false;
  return close_block(cut_off);
}

}  // namespace tessera
