#include "text/reply/gemma_string.h"

#include "text/reply/argument_type.h"
#include "text/reply/syntax.h"

namespace tessera::reply {
namespace {

// Whether a closing quote comes before the next call.
bool is_closed_later(Cursor in) {
  for (;; in.take()) {
    in.take_run("<");
    if (in.at_end() || in.sees(kGemmaCalls.before_name)) return false;
    if (in.sees(kGemmaQuote)) return true;
  }
}

bool call_ends(Cursor in) {
  while (in.accept_here("}") || in.accept_here("]")) continue;
  return in.accept_here(kGemmaCalls.terminator) && !is_closed_later(in);
}

}  // namespace

// A plain quote that closes no other is the end if the call ends there. Before an argument it may
// be the end or the text's own.
bool GemmaString::accept_end(Cursor& in) const {
  if (in.accept_here(kGemmaQuote)) return true;
  Cursor after = in;
  if (parameters_ == nullptr || has_markup_ || quotes_ % 2 != 0 || !after.accept_here("\""))
    return false;
  require(!argument_follows(after));
  if (!call_ends(after)) return false;
  in = after;
  return true;
}

std::string GemmaString::read_text(Cursor& in) {
  if (parameters_ != nullptr && !has_markup_ && in.peek() == '<') {
    require(!call_ends(in));
    has_markup_ = in.sees(kGemmaCalls.trigger) || in.sees(kGemmaCalls.terminator);
  }
  if (in.peek() == '"') ++quotes_;
  std::string text(1, in.take());
  return text += in.take_run("<\"");
}

// Code has such keys too, but with a space before them and other quotes earlier.
bool GemmaString::argument_follows(Cursor in) const {
  if (!in.accept_here(",")) return false;
  if (quotes_ == 0) in.skip_space();
  const std::string key(in.word(":\n<\""));
  return in.accept_here(":") && ArgumentType(*parameters_, key).listed();
}

}  // namespace tessera::reply
