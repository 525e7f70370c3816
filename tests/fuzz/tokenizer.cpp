// A JSON object is a tokenizer: GGUF's metadata, or all of Hugging Face's files in one. Any other
// input is a text, for one of the goldens' tokenizers.
#include "text/tokenizer/tokenizer.h"

#include <nlohmann/json.hpp>

#include "tests/fuzz/fuzz.h"
#include "text/streaming.h"

namespace tessera::fuzz {
namespace {

using nlohmann::json;

struct Style {
  Tokenizer tokenizer;
  bool lossless;
};

std::vector<Style> read_styles() {
  std::vector<Style> styles;
  for (const json& style : json::parse(read_file("tests/text/goldens/tokenizers.json"))) {
    const auto name = style["name"].get<std::string>();
    styles.push_back(
        {Tokenizer(vocabulary_from_hugging_face(style["tokenizer"], {}, {}, {})),
         name == "gpt-2" || name == "llama-bpe" || name == "tekken" || name == "deepseek-v3"});
  }
  return styles;
}

// Returns the text's round trip.
std::string check(const Tokenizer& tokenizer, std::string_view text) {
  const std::vector<Token> tokens = tokenizer.encode(text);
  for (const Token token : tokens) require(token >= 0 && token < tokenizer.size());
  require(tokenizer.encode(text, {.give_up_above = tokens.size()}) == tokens);
  tokenizer.encode(text, {.add_special = true, .parse_special = false});
  return tokenizer.decode(tokens);
}

void check_file(const json& file) {
  try {
    const Tokenizer tokenizer(file.contains("tokenizer.ggml.model")
                                  ? vocabulary_from_gguf(file)
                                  : vocabulary_from_hugging_face(file, file, file, file));
    std::string text = " the e\u0301 東 12\n\n";
    for (Token token = std::max(0, tokenizer.size() - 12); token < tokenizer.size(); ++token)
      text += tokenizer.bytes(token);
    check(tokenizer, text);
  } catch (const TokenizerError& error) {
    require(std::string_view(error.what()).find('\n') == std::string_view::npos);
  }
}

}  // namespace

void test_one(std::string_view input) {
  if (const json file = json::parse(input, nullptr, false); file.is_object())
    return check_file(file);
  static const std::vector<Style> styles = read_styles();
  const Style& style = styles[input.size() % styles.size()];
  const std::string round_trip = check(style.tokenizer, input);
  require(!style.lossless || round_trip == to_valid_utf8(input));
  for (const Token token : style.tokenizer.encode(input, {.parse_special = false}))
    require(!style.lossless || !style.tokenizer.is_control(token));
}

}  // namespace tessera::fuzz
