// The part of ReplyParser that reads harmony's messages.
#include "text/reply/harmony.h"

#include <nlohmann/json.hpp>

#include "text/reply/parser.h"

namespace tessera {
namespace {

using reply::Cursor;

struct Header {
  std::string_view channel, recipient;
};

std::string_view read_word(Cursor& in) {
  in.skip_space();
  return in.word(" \t\r\n<{");
}

// Such as "json". Without its tag, only what follows tells it from the first word of the body.
bool accept_type(Cursor& in) {
  Cursor ahead = in;
  const bool tagged = ahead.accept(harmony::kConstrain);
  const bool named = !read_word(ahead).empty();
  const bool is_type =
      tagged || (named && (ahead.sees(harmony::kMessage) || ahead.sees("{") ||
                           ahead.sees(harmony::kConstrain) || ahead.sees(harmony::kChannel)));
  if (is_type) in = ahead;
  return is_type;
}

// Models repeat its fields, reorder them and leave some out. The last of a kind counts, and the
// body starts with whatever is no field.
Header accept_header(Cursor& in) {
  Header header;
  while (!in.accept(harmony::kMessage)) {
    if (in.accept(harmony::kChannel)) {
      header.channel = read_word(in);
    } else if (in.accept("to=")) {
      if (const std::string_view name = read_word(in); name != "assistant") header.recipient = name;
    } else if (in.accept(harmony::kStart)) {
      in.accept("assistant");
    } else if (in.accept(harmony::kEnd)) {
      header = {};
    } else if ((header.channel.empty() && header.recipient.empty()) || !accept_type(in)) {
      break;
    }
  }
  return header;
}

}  // namespace

bool ReplyParser::read_header() {
  Cursor in = cursor();
  if (in.only_space_is_left()) return false;
  const Header header = accept_header(in);
  const bool called = accept_addressed_call(in, header.recipient);
  drop_before(in);
  new_message_ = true;
  if (called) return enter(State::kArguments);
  return enter(header.channel.starts_with("analysis") ? State::kReasoningStart : State::kMessage);
}

// The model knows tools of its own, such as "python", and what it sends them need not be JSON.
bool ReplyParser::accept_addressed_call(Cursor& in, std::string_view recipient) {
  if (format_.syntax.calls == nullptr || recipient.empty()) return false;
  if (recipient.starts_with(harmony::kNamespace))
    recipient.remove_prefix(harmony::kNamespace.size());
  const bool any_name = format_.unknown_tools && !format_.enforced && in.sees("{");
  try {
    start_call({in,
                *format_.syntax.calls,
                std::string(recipient),
                {.tools = *format_.tools, .any_name = any_name, .exact = format_.enforced}});
    return true;
  } catch (const reply::Malformed&) {
    return false;
  }
}

// An answer that has a format may spell the tag, and no message follows it.
bool ReplyParser::read_message() {
  if (!format_.calls_after_text) {
    release(ReplyPart::Kind::kText, held().size());
    return false;
  }
  release(ReplyPart::Kind::kText, certain_before(find_close(), harmony::kEnd));
  return pass_close(State::kHeader);
}

}  // namespace tessera
