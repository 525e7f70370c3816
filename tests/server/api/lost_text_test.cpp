#include "server/api/chat/lost_text.h"

#include <doctest/doctest.h>

#include <nlohmann/json.hpp>
#include <string>

#include "text/chat/chat_template.h"

namespace tessera {
namespace {

// `body` prints one message, `m`.
bool needs_one_render(const std::string& body) {
  const Json messages = Json::parse(R"([
    {"role": "system", "content": "Be brief.\n"},
    {"role": "user", "content": " Is it \"lit\"? "},
    {"role": "assistant", "content": "I will look.", "tool_calls": [{"id": "c"}]},
    {"role": "tool", "tool_call_id": "c", "content": "{\"lamp\": \"on\"}\n<end>"},
    {"role": "assistant", "content": "<think>It is on.</think>Yes."},
    {"role": "user", "content": ""}])");
  Vocabulary vocabulary{.alphabet = Alphabet::Characters, .tokens = {"a"}};
  vocabulary.scores.resize(1);
  const ChatTemplate chat("{% for m in messages %}" + body + "{% endfor %}", Tokenizer(vocabulary));
  return plainly_shows_all(chat.render({messages}), messages);
}

TEST_CASE("an ordinary history is rendered once, however the template trims or escapes it") {
  CHECK(needs_one_render("{{ m.content }}"));
  CHECK(needs_one_render("{{ m.content | trim | tojson }}"));
  CHECK(needs_one_render("{{ m.content.split('</think>')[-1] if not m.tool_calls }}"));
}

TEST_CASE("the template's own words do not pass for a message") {
  CHECK_FALSE(needs_one_render("{{ m.content if m.role != 'tool' else '<end>' }}"));
  CHECK_FALSE(needs_one_render("{{ m.content if m.role != 'system' else 'Be brief.' }}"));
}

}  // namespace
}  // namespace tessera
