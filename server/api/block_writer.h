// What the replies of /v1/responses and /v1/messages have in common: a list of blocks of reasoning,
// text or a call, each of which a stream opens, extends and closes.
#pragma once

#include <cstddef>
#include <string>

#include "server/api/dialect.h"

namespace tessera {

class BlockWriter : public ReplyWriter {
 public:
  using ReplyWriter::ReplyWriter;

  std::string events(const Delta& delta) final;

 protected:
  // Each gives events about the block at index(). An unfinished call is never closed, since agents
  // run a call as soon as it is.
  virtual std::string open_block(const ReplyPart& first_piece) = 0;
  virtual std::string extend_block(const ReplyPart& piece) = 0;
  virtual std::string close_block(bool cut_off) = 0;

  size_t index() const { return reply_.parts.size() - 1; }
  const Delta& reply() const { return reply_; }  // So far.
  const ReplyPart& block() const { return reply_.parts.back(); }

 private:
  std::string close_open_block(bool cut_off);

  Delta reply_;
  bool open_ = false;
};

}  // namespace tessera
