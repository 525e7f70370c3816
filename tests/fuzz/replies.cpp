// Two bytes choose a format and a way to cut the rest, which is a reply. Streamed equals whole,
// and only a finished call's arguments are JSON.
#include <nlohmann/json.hpp>

#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/syntaxes.h"
#include "text/reply/parser.h"
#include "text/streaming.h"

namespace tessera::fuzz {
namespace {

using Json = nlohmann::ordered_json;

ReplyFormat format_of(uint8_t choice) {
  static const auto tools = std::make_shared<const Json>(Json::parse(R"({"now": null, "f": {
    "$defs": {"loop": {"$ref": "#/$defs/loop"}},
    "properties": {"s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"},
                   "list": {"type": "array"}, "loop": {"$ref": "#/$defs/loop"},
                   "maybe": {"anyOf": [{"enum": ["1"]}, {"type": "null"}]}}}})"));
  const ReplySyntax& syntax = kSyntaxes[choice % 8 % std::size(kSyntaxes)];
  return {.syntax = syntax,
          .start = syntax.reasoning_open.empty() ? ReplyStart::kAnswer
                                                 : static_cast<ReplyStart>(choice / 32 % 3),
          .tools = tools,
          .parallel_calls = (choice & 8) == 0,
          .calls_after_text = (choice & 16) == 0,
          .calls_in_reasoning = syntax.calls != nullptr && syntax.calls->may_end_reasoning,
          .enforced = choice >= 192};
}

// As the server does it.
std::vector<ReplyPart> read(const ReplyFormat& format, std::string_view reply, size_t piece,
                            bool cut_off) {
  Utf8Assembler characters;
  StopMatcher stops({"abab!", "ba!", "é."});
  ReplyParser parser(format);
  std::vector<ReplyPart> parts;
  const auto add = [&](std::vector<ReplyPart> more) {
    for (ReplyPart& part : more) {
      require(!part.text.empty() && to_valid_utf8(part.text) == part.text);
      append_part(parts, std::move(part));
    }
  };
  for (size_t at = 0; at < reply.size(); at += piece)
    add(parser.push(stops.push(characters.push(reply.substr(at, piece)))));
  add(parser.push(stops.push(characters.finish())));
  add(parser.push(stops.finish()));
  add(parser.finish(cut_off));
  return parts;
}

}  // namespace

void test_one(std::string_view input) {
  if (input.size() < 2) return;
  const ReplyFormat format = format_of(input[0]);
  const std::string_view reply = input.substr(2);
  const auto cutting = static_cast<uint8_t>(input[1]);
  const bool cut_off = (cutting & 16) != 0;
  const std::vector<ReplyPart> whole = read(format, reply, reply.size(), cut_off);
  require(read(format, reply, 1 + cutting % 16, cut_off) == whole);
  for (const ReplyPart& part : whole) {
    if (part.kind != ReplyPart::Kind::kCall) continue;
    require(part.begins_call() && part.text.starts_with('{'));
    require(Json::accept(part.text) != part.unfinished);
    require(!part.unfinished || &part == &whole.back());
  }
}

}  // namespace tessera::fuzz
