// Whether the server's work on text grows linearly: each case runs at a size and at ten times it.
// From the repository's root: build/tests/linearity [GGUF...]. Each file adds its tokenizer.
#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <functional>
#include <iterator>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "server/api/json.h"
#include "text/chat/built_in_templates.h"
#include "text/chat/chat_template.h"
#include "text/reply/parser.h"
#include "text/streaming.h"
#include "weights/model_files.h"

namespace {

size_t held_bytes = 0;
size_t peak_bytes = 0;

}  // namespace

[[gnu::noinline]] void* operator new(size_t size) {
  void* const block = std::malloc(size);
  if (block == nullptr) throw std::bad_alloc();
  held_bytes += malloc_usable_size(block);
  peak_bytes = std::max(peak_bytes, held_bytes);
  return block;
}

[[gnu::noinline]] void operator delete(void* block) noexcept {
  held_bytes -= malloc_usable_size(block);
  std::free(block);
}

void operator delete(void* block, size_t /*size*/) noexcept { operator delete(block); }

namespace tessera {
namespace {

constexpr size_t kUsualBytes = 100'000;
constexpr double kMaxGrowth = 30;  // Linear work grows 10 times, and quadratic work 100 times.
constexpr double kNoiseMs = 0.5;

// Text that starts with `head`, repeats `unit` and ends with `tail`. A # counts the repeats.
struct Pattern {
  std::string name, unit, head, tail;

  std::string text(size_t bytes) const {
    const size_t counter = unit.find('#');
    std::string text = head;
    for (size_t i = 0; text.size() < bytes; ++i)
      text += counter == std::string::npos
                  ? unit
                  : std::string(unit).replace(counter, 1, std::to_string(i));
    return text + tail;
  }
};

const std::vector<Pattern> kTexts = {
    {"prose", "The naïve cat didn't sit on mat #; it ran.\n\n  if (x) { return \"東京\"; }\n"},
    {"letters", "a"},
    {"capitals", "A"},
    {"spaces", " "},
    {"digits", "7"},
    {"newlines", "\n"},
    {"CJK", "東"},
    {"emoji", "🧬"},
    {"marks", "\u0301"},
    {"brackets", "<"},
};

const std::vector<Pattern> kBodies = {
    {"one string", "ab\\n\\u6771", R"({"prompt":")", R"("})"},
    {"token ids", "#,", R"({"prompt":[)", "0]}"},
    {"keys", R"("k#":0,)", "{", R"("last":0})"},
    {"one key", R"("k":0,)", "{", R"("last":0})"},
    {"spaces", " ", "{", "}"},
    {"digits", "7", R"({"top_p":0.)", "}"},
    {"nesting", "[[[[[[[[]]]]]]]],", R"({"a":[)", "0]}"},
};

const std::string kQuestion = R"({"role":"user","content":"Is the hall lit?"})";
const std::string kCall =
    R"({"role":"assistant","content":"","tool_calls":[{"function":{"name":"f","arguments":{)";
const std::vector<Pattern> kChats = {
    {"turns", kQuestion + R"(,{"role":"assistant","content":"It has been lit # times."},)",
     R"({"messages":[)", kQuestion + "]}"},
    {"turns with reasoning", kQuestion + R"(,{"role":"assistant","content":"It is."},)",
     R"({"kwargs":{"enable_thinking":true},"messages":[)", kQuestion + "]}"},
    {"letters", "a", R"({"messages":[{"role":"user","content":")", R"("}]})"},
    {"spaces", " ", R"({"messages":[{"role":"user","content":")", R"("}]})"},
    {"newlines", "\\n", R"({"messages":[{"role":"user","content":")", R"("}]})"},
    {"CJK", "東", R"({"messages":[{"role":"user","content":")", R"("}]})"},
    {"results", R"(,{"role":"tool","content":"Lamp # is on.","tool_call_id":"c"})",
     R"({"messages":[)" + kQuestion + "," + kCall + "}}}]}", "]}"},
    {"arguments", R"("k#":"v",)", R"({"messages":[)" + kQuestion + "," + kCall,
     R"("last":0}}}]}]})"},
    {"tools",
     R"({"type":"function","function":{"name":"f#","parameters":{"properties":{"on":{}}}}},)",
     R"({"messages":[)" + kQuestion + R"(],"tools":[)",
     R"({"type":"function","function":{"name":"f","parameters":{"properties":{}}}}]})"},
    {"variables", R"("k#":0,)", R"({"messages":[)" + kQuestion + R"(],"kwargs":{)",
     R"("last":0}})"},
};

struct Cost {
  double ms = 0;  // Of CPU time.
  double bytes = 0;
};

using Work = std::function<void(const std::string&)>;

// The best of three runs: on a busy machine, even CPU time varies twofold.
Cost measure(const Work& work, const std::string& text) {
  const size_t before = peak_bytes = held_bytes;
  std::clock_t least = std::numeric_limits<std::clock_t>::max();
  for (int run = 0; run < 3; ++run) {
    const std::clock_t start = std::clock();
    work(text);
    least = std::min(least, std::clock() - start);
  }
  return {1e3 * static_cast<double>(least) / CLOCKS_PER_SEC,
          static_cast<double>(peak_bytes - before)};
}

class Table {
 public:
  Table() {
    fmt::print("| Work | Input | ms at 100 kB | ms at 1 MB | Growth | MB at 1 MB | Growth |\n");
    fmt::print("| --- | --- | --- | --- | --- | --- | --- |\n");
  }

  void add(const std::string& name, const std::vector<Pattern>& patterns, const Work& work) {
    for (const Pattern& pattern : patterns) {
      const Cost usual = measure(work, pattern.text(kUsualBytes));
      const Cost large = measure(work, pattern.text(10 * kUsualBytes));
      const double slower = large.ms / std::max(usual.ms, kNoiseMs);
      const double larger = large.bytes / std::max<double>(usual.bytes, kUsualBytes);
      const bool linear = slower <= kMaxGrowth && larger <= kMaxGrowth;
      faults_ += linear ? 0 : 1;
      fmt::print("| {} | {} | {:.1f} | {:.1f} | {:.1f} | {:.1f} | {:.1f} |{}\n", name, pattern.name,
                 usual.ms, large.ms, slower, large.bytes / 1e6, larger,
                 linear ? "" : " not linear");
      std::fflush(stdout);
    }
  }

  int faults() const { return faults_; }

 private:
  int faults_ = 0;
};

std::string read_file(const std::string& name) {
  std::ifstream file("tests/text/" + name);
  if (!file) throw std::runtime_error("run this from the repository's root");
  return {std::istreambuf_iterator<char>(file), {}};
}

// The tests' vocabularies are small. Real ones also merge runs of one character.
Tokenizer with_runs(const nlohmann::json& tokenizer) {
  const nlohmann::json config = {{"bos_token", "<s>"}, {"eos_token", "</s>"}};
  Vocabulary vocabulary = vocabulary_from_hugging_face(tokenizer, config, {}, {});
  for (std::string run : {"a", "A", "7", "<", "Ġ", "▁", "Ċ", "\n"}) {
    if (std::ranges::count(vocabulary.tokens, run) == 0) continue;
    for (; run.size() < 32; run += run) {
      vocabulary.merges.emplace_back(run, run);
      vocabulary.tokens.push_back(run + run);
    }
  }
  return Tokenizer(vocabulary);
}

void add_tokenizer(Table& table, const std::string& name, const Tokenizer& tokenizer) {
  table.add("tokenise " + name, kTexts, [&](const std::string& text) { tokenizer.encode(text); });
}

void add_templates(Table& table, const Tokenizer& tokenizer) {
  for (const std::string name :
       {"alternating", "chatml_tools", "headers", "tagged_turns", "deepseek4"}) {
    const ChatTemplate chat_template(name == "deepseek4"
                                         ? std::string(kDeepSeek4Template)
                                         : read_file("templates/" + name + ".jinja"),
                                     tokenizer);
    table.add("render " + name, kChats, [&](const std::string& text) {
      const Json body = parse_object(text);
      const auto optional = [&](const char* key) {
        return body.contains(key) ? &body[key] : nullptr;
      };
      chat_template.render({body["messages"], optional("tools"), optional("kwargs")});
    });
  }
}

// As the server reads a reply: token by token.
void read_reply(const CallSyntax& calls, std::string_view reply) {
  constexpr size_t kTokenBytes = 4;
  Utf8Assembler characters;
  StopMatcher stops({std::string(1023, 'a') + "b", "\n\nUser:"});
  ReplyParser parser({.syntax = {"<think>", "</think>", &calls},
                      .start = ReplyStart::kUndecided,
                      .tools = std::make_shared<const Json>(parse_object(R"({"f":null})")),
                      .calls_in_reasoning = calls.may_end_reasoning});
  for (size_t at = 0; at < reply.size(); at += kTokenBytes)
    parser.push(stops.push(characters.push(reply.substr(at, kTokenBytes))));
  parser.finish();
}

std::vector<Pattern> replies_with(const CallSyntax& calls) {
  const std::string open =
      fmt::format("{}{}f{}", calls.before_calls, calls.before_name, calls.after_name);
  const std::string close = fmt::format("{}{}", calls.after_arguments, calls.after_calls);
  std::string before = R"({"s": ")";
  std::string after = R"("})";
  if (calls.form == ArgumentForm::kGemma) {
    before = fmt::format("{{s:{}", kGemmaQuote);
    after = fmt::format("{}}}", kGemmaQuote);
  } else if (calls.form == ArgumentForm::kTagged) {
    before = fmt::format("{}s{}", calls.tags.before_key, calls.tags.before_string);
    after = calls.tags.after_value;
  }
  return {{"reasoning spaces", " ", "<think>So", "</think>"},
          {"a long call", "word ", open + before, after + close},
          {"a call of closing tags", close.substr(close.find_last_of('\n') + 1), open + before,
           after + close},
          {"a call of ends of values", after + "#", open + before, after + close},
          {"many calls", open + before + "#" + after + close + "\n"},
          {"broken calls", open},
          {"calls in reasoning", open + before + "#" + after + close, "<think>"},
          {"broken calls in reasoning", open + before, "<think>"}};
}

int run(const std::vector<std::string>& models) {
  Table table;
  const nlohmann::json styles = nlohmann::json::parse(read_file("goldens/tokenizers.json"));
  table.add("parse a request", kBodies, [](const std::string& text) { parse_object(text); });
  add_templates(table, with_runs(styles[0]["tokenizer"]));
  table.add("parse a reply", kTexts,
            [](const std::string& text) { read_reply(kQwenJsonCalls, text); });
  for (const auto& syntax : {std::pair{"JSON", &kQwenJsonCalls},
                             {"XML", &kQwenXmlCalls},
                             {"Llama", &kLlamaCalls},
                             {"Gemma", &kGemmaCalls},
                             {"DSML", &kDsmlCalls}})
    table.add(fmt::format("parse {} calls", syntax.first), replies_with(*syntax.second),
              [&](const std::string& text) { read_reply(*syntax.second, text); });
  for (const nlohmann::json& style : styles)
    add_tokenizer(table, style["name"], with_runs(style["tokenizer"]));
  for (const std::filesystem::path path : models)
    add_tokenizer(table, path.stem(), Tokenizer(vocabulary_from_gguf(ModelFiles(path).metadata())));
  fmt::print("\n{} cases grow more than {} times.\n", table.faults(), kMaxGrowth);
  return table.faults() == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) {
  try {
    return tessera::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "linearity: %s\n", error.what());
    return EXIT_FAILURE;
  }
}
