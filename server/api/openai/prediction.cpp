#include "server/api/openai/prediction.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>

#include "server/api/common_fields.h"
#include "server/limits.h"

namespace tessera::openai {
namespace {

// Unlike a message's parts, these are pieces of one text, so nothing comes between them.
std::string read_text(const Field& content) {
  if (content.json().is_string()) return content.text();
  if (!content.json().is_array()) content.refuse("must be a string or an array of text parts");
  std::string text;
  for (size_t i = 0; i < content.size(); ++i) {
    content.at(i)["type"].one_of({"text"});
    text += content.at(i)["text"].text();
  }
  return text;
}

}  // namespace

void read_prediction(const Field& prediction, const ServedModel& model,
                     GenerationRequest& request) {
  if (!prediction) return;
  if (prediction["type"]) prediction["type"].one_of({"content"});
  const Field content = prediction["content"];
  std::vector<Token>& tokens = request.work.prediction;
  try {
    tokens = model.tokenizer.encode(
        read_text(content),
        {.parse_special = false, .continues = true, .give_up_above = kMaxTokenized});
  } catch (const TextTooLong&) {
    refuse_too_many_tokens(content);
  }
  std::erase_if(tokens, [&](Token token) { return token >= model.vocab(); });
  tokens.resize(std::min<size_t>(tokens.size(), model.context()));  // No reply is longer.
  request.has_prediction = true;
}

}  // namespace tessera::openai
