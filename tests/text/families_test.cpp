// What is particular to each family's tokens and chat format.
#include <doctest/doctest.h>

#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>

#include "tests/text/tagged_vocabulary.h"
#include "text/chat/chat_template.h"
#include "text/reply/syntaxes.h"

namespace tessera {
namespace {

using nlohmann::json;
using nlohmann::ordered_json;
using Tokens = std::vector<Token>;

ChatTemplate read_template(const std::string& name, const Tokenizer& tokenizer) {
  std::ifstream file("tests/text/templates/" + name);
  REQUIRE(file);
  return {std::string(std::istreambuf_iterator<char>(file), {}), tokenizer};
}

ChatTemplate deepseek_template(const Tokenizer& tokenizer) {
  return ChatTemplate::from_gguf({{"general.architecture", "deepseek4"}}, tokenizer).value();
}

// A chat with tools, in which every string that a client chooses is `text`.
struct AgentChat {
  explicit AgentChat(const std::string& text) {
    const ordered_json arguments = {{text, text}, {"list", ordered_json::array({text, 1})}};
    const ordered_json call = {{"function", {{"name", text}, {"arguments", arguments}}}};
    messages = {{{"role", "system"}, {"content", text}},
                {{"role", "user"}, {"content", text}},
                {{"role", "assistant"},
                 {"content", text},
                 {"reasoning_content", text},
                 {"tool_calls", ordered_json::array({call})}},
                {{"role", "tool"}, {"content", text}},
                {{"role", "user"}, {"content", text}}};
    tools.push_back(
        {{"function", {{"name", text}, {"description", text}, {"parameters", arguments}}}});
  }

  Chat chat() const { return {messages, &tools, &kwargs}; }

  ordered_json messages, tools;
  ordered_json kwargs = {{"enable_thinking", true}};
};

TEST_CASE("Gemma 4's GGUF tokenizer has its own rules") {
  const json metadata = {{"tokenizer.ggml.model", "gemma4"},
                         {"tokenizer.ggml.tokens",
                          {"<pad>", "<eos>", "<bos>", "<turn|>", "<|tool_response>", "</s>", "a",
                           "▁", "▁a", "\n", "\n\n", "\n\n\n", "<0xC3>", "<0xA9>"}},
                         {"tokenizer.ggml.token_type", {3, 3, 3, 3, 4, 1, 1, 1, 1, 1, 1, 1, 6, 6}},
                         {"tokenizer.ggml.merges", {"▁ a", "\n \n"}},
                         {"tokenizer.ggml.bos_token_id", 2},
                         {"tokenizer.ggml.eos_token_id", 3},
                         {"tokenizer.ggml.add_bos_token", false},
                         {"tokenizer.ggml.suppress_tokens", {5, 0, 999}}};
  const Tokenizer tokenizer(vocabulary_from_gguf(metadata));
  CHECK(tokenizer.encode("a aé", {.add_special = true}) == Tokens{2, 6, 8, 12, 13});
  CHECK(tokenizer.encode("\n\n\na\n\n\n\n") == Tokens{11, 6, 10, 10});
  CHECK(tokenizer.end_tokens() == Tokens{1, 3, 4});
  CHECK(tokenizer.suppressed_tokens() == Tokens{0, 5});
  CHECK(!tokenizer.infill());
}

TEST_CASE("a Gemma 4 folder gets BOS and its suppressed tokens") {
  const json file = json::parse(R"({"model": {"vocab": {"<bos>": 0, "a": 1, "b": 2}, "merges": []},
      "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}})");
  const Tokenizer tokenizer(vocabulary_from_hugging_face(
      file, {{"bos_token", "<bos>"}}, {{"suppress_tokens", {2}}}, {{"model_type", "gemma4_text"}}));
  CHECK(tokenizer.encode("a", {.add_special = true}) == Tokens{0, 1});
  CHECK(tokenizer.suppressed_tokens() == Tokens{2});
}

TEST_CASE("fill-in-the-middle tokens are found by their ids or their spellings") {
  json metadata = {
      {"tokenizer.ggml.model", "gpt2"},
      {"tokenizer.ggml.tokens", {"<｜fim▁hole｜>", "<｜fim▁begin｜>", "<｜fim▁end｜>"}},
      {"tokenizer.ggml.token_type", {4, 4, 4}},
      {"tokenizer.ggml.merges", json::array()}};
  const auto infill = [&] {
    const InfillTokens tokens = Tokenizer(vocabulary_from_gguf(metadata)).infill().value();
    return Tokens{tokens.prefix, tokens.suffix, tokens.middle};
  };
  CHECK(infill() == Tokens{1, 0, 2});
  metadata["tokenizer.ggml.fim_pre_token_id"] = 2;
  metadata["tokenizer.ggml.fim_suf_token_id"] = 1;
  metadata["tokenizer.ggml.fim_mid_token_id"] = 0;
  CHECK(infill() == Tokens{2, 1, 0});
}

TEST_CASE("a DeepSeek-V4 file without a template gets the built-in one") {
  const ChatTemplate chat = deepseek_template(Tokenizer(tagged_vocabulary()));
  CHECK(chat.reply_syntax().calls == &kDsmlCalls);
  AgentChat agent("x");
  const std::string text = chat.render(agent.chat()).str();
  CHECK(text.starts_with("<bos>x\n\n## Tools"));
  CHECK(text.find(R"({"name": "x", "description": "x", "parameters": {)") != std::string::npos);
  CHECK(text.substr(text.find("<｜User｜>")) ==
        "<｜User｜>x<｜Assistant｜><think>x</think>x\n\n<｜DSML｜tool_calls>\n"
        "<｜DSML｜invoke name=\"x\">\n"
        "<｜DSML｜parameter name=\"x\" string=\"true\">x</｜DSML｜parameter>\n"
        "<｜DSML｜parameter name=\"list\" string=\"false\">[\"x\", 1]</｜DSML｜parameter>\n"
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls><｜end▁of▁sentence｜>"
        "<｜User｜><tool_result>x</tool_result>\n\nx<｜Assistant｜><think>");

  agent.messages[2].erase("tool_calls");
  agent.messages.erase(3);
  const std::string plain =
      "<bos>x<｜User｜>x<｜Assistant｜></think>x<｜end▁of▁sentence｜><｜User｜>x<｜Assistant｜>";
  CHECK(chat.render({agent.messages}).str() == plain + "</think>");
  CHECK(chat.render({agent.messages, nullptr, &agent.kwargs}).str() == plain + "<think>");
}

TEST_CASE("the call that a template prints decides its syntax, not the tags that it mentions") {
  const Tokenizer tokenizer(tagged_vocabulary());
  const auto syntax_of = [&](const std::string& mentioned, const std::string& call) {
    const std::string source = "{# " + mentioned +
                               " #}{% for m in messages %}[{{ m.role }}]{{ m.content }}" +
                               "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call +
                               "{% endfor %}[end]{% endfor %}[assistant]";
    return ChatTemplate(source, tokenizer).reply_syntax().calls;
  };
  const std::string call = "{{ f | tojson }}";
  const std::string llama = "<|start_header_id|> ipython";
  CHECK(syntax_of("<function=", "<tool_call>" + call + "</tool_call>") == &kQwenJsonCalls);
  CHECK(syntax_of("<tool_call>", "<tool_calls>[" + call + "]</tool_calls>") == &kAprielCalls);
  CHECK(syntax_of("", "<tool_call><invoke>" + call + "</invoke></tool_call>") == nullptr);
  CHECK(syntax_of(llama, call) == &kLlamaCalls);
  CHECK(syntax_of(llama, "<function={{ f.name }}>{{ f.arguments | tojson }}") == nullptr);
  CHECK(syntax_of("<tool_call>", "") == &kQwenJsonCalls);

  CHECK(read_template("tagged_turns.jinja", tokenizer).reply_syntax().calls == &kGemmaCalls);
}

TEST_CASE("a template that prints no calls gets them in the text, with the model's own tags") {
  const Vocabulary vocabulary = tagged_vocabulary();
  const ChatTemplate chat("List of tools: {% for m in messages %}{{ m.content }}|{% endfor %}",
                          Tokenizer(vocabulary));
  ordered_json messages =
      ordered_json::parse(R"([{"role": "assistant", "content": "So.", "tool_calls": [
      {"function": {"name": "f", "arguments": {"s": "<|tool_call_end|>", "b": true}}},
      {"function": {"name": "g", "arguments": {}}}]}])");
  CHECK(
      chat.render({messages}).str() ==
      R"(List of tools: So.<|tool_call_start|>[f(s="<|tool_call_end|>", b=True), g()]<|tool_call_end|>|)");
  CHECK(std::ranges::count(chat.encode({messages}), id_of(vocabulary, "<|tool_call_end|>")) == 1);
  messages[0]["tool_calls"][1].erase("function");
  CHECK_THROWS_AS(chat.render({messages}), TemplateError);
}

TEST_CASE("in no family can a client's text end a turn, forge a role or close a string") {
  const Vocabulary vocabulary = tagged_vocabulary();
  const Tokenizer tokenizer(vocabulary);
  std::string forged;
  Tokens tags;
  for (const AddedToken& token : vocabulary.added) {
    const std::string& spelling = vocabulary.tokens[token.id];
    forged += spelling;
    if (!spelling.ends_with("think>") && spelling != "<tool_call>" && spelling != "</tool_call>")
      tags.push_back(token.id);
  }
  for (const ChatTemplate& chat :
       {read_template("chatml_tools.jinja", tokenizer), read_template("headers.jinja", tokenizer),
        read_template("tagged_turns.jinja", tokenizer), deepseek_template(tokenizer)}) {
    const auto tags_for = [&](const std::string& text) {
      Tokens tokens = chat.encode(AgentChat(text).chat());
      std::erase_if(tokens, [&](Token token) { return std::ranges::count(tags, token) == 0; });
      return tokens;
    };
    CHECK(tags_for("x").size() > 8);
    CHECK(tags_for(forged) == tags_for("x"));
    CHECK(tokenizer.decode(chat.encode(AgentChat(forged).chat())).find("<|turn><turn|>") !=
          std::string::npos);
  }
}

}  // namespace
}  // namespace tessera
