// OpenAI's embeddings, and llama-server's.
#include <fmt/compile.h>
#include <openssl/evp.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "server/api/retrieval/inputs.h"
#include "server/api/retrieval/retrieval.h"

namespace tessera::retrieval {
namespace {

// Values of llama-server's embd_normalize. Any other is the p of a p-norm.
constexpr int kUnnormalised = -1, kInt16Range = 0, kEuclidean = 2;

double norm(std::span<const float> vector, int kind) {
  if (kind == kUnnormalised) return 1;
  double sum = 0;
  for (const double value : vector) {
    if (kind == kInt16Range)
      sum = std::max(sum, std::abs(value));
    else
      sum += kind == kEuclidean ? value * value : std::pow(std::abs(value), kind);
  }
  return kind == kInt16Range ? sum / 32760 : std::pow(sum, 1.0 / kind);
}

// These write straight into the reply: a tree of JSON would take longer than a GPU does.
void append_floats(std::string& json, std::span<const float> vector) {
  constexpr size_t kLongest = 20;  // -1234567800000000.0 and a comma.
  const size_t start = json.size();
  json.resize(start + 1 + kLongest * vector.size());
  char* end = &json[start];
  for (const float value : vector) end = fmt::format_to(end, FMT_COMPILE(",{}"), value);
  json[start] = '[';
  json.resize(end - json.data());
  json += ']';
}

void append_base64(std::string& json, std::span<const float> vector) {
  json += '"';
  const size_t start = json.size();
  json.resize(start + (vector.size_bytes() + 2) / 3 * 4 + 1);
  EVP_EncodeBlock(reinterpret_cast<uint8_t*>(&json[start]),
                  reinterpret_cast<const uint8_t*>(vector.data()),
                  static_cast<int>(vector.size_bytes()));
  json.back() = '"';  // In place of its NUL.
}

class EmbeddingsWriter final : public WholeWriter {
 public:
  EmbeddingsWriter(const Field& body, const ServedModel& model, bool openai)
      : WholeWriter(random_id("embd-")),
        model_(model.name),
        openai_(openai),
        normalisation_(static_cast<int>(body["embd_normalize"].integer(-1, 16, kEuclidean))) {
    const int size = model.engine.limits().pooler.size;
    dimensions_ = body["dimensions"].integer(1, size, size);
    if (const Field format = body["encoding_format"])
      base64_ = format.one_of({"float", "base64"}) == "base64" && openai;
  }

  std::string whole(const std::vector<Delta>& choices, const Usage& usage) override {
    std::string list = "[";
    list.reserve(choices.size() * (dimensions_ * (base64_ ? 6 : 13) + 64));
    for (const Delta& result : choices) {
      require_finite(result);
      list += openai_
                  ? fmt::format(R"({{"object":"embedding","index":{},"embedding":)", result.choice)
                  : fmt::format(R"({{"index":{},"embedding":[)", result.choice);
      (base64_ ? append_base64 : append_floats)(list, finished(result.pooled));
      list += openai_ ? "}," : "]},";
    }
    list.back() = ']';
    if (!openai_) return list;
    return with_member(
        dump({{"object", "list"}, {"model", model_}, {"usage", describe_usage(usage)}}), "data",
        list);
  }

 private:
  std::vector<float> finished(std::vector<float> vector) const {
    vector.resize(dimensions_);
    if (const double length = norm(vector, normalisation_); length > 0)
      for (float& value : vector) value = static_cast<float>(value / length);
    return vector;
  }

  std::string model_;
  bool openai_;
  int normalisation_;
  size_t dimensions_ = 0;
  bool base64_ = false;
};

// LangChain sends the ids of OpenAI's vocabulary unless it is told not to. They would embed some
// other text, and only the lack of the model's own BOS and EOS gives them away.
std::vector<Token> read_tokens(const Field& field, const ServedModel& model) {
  const Tokenizer& tokenizer = model.tokenizer;
  const std::vector<Token> example = tokenizer.encode("a", {.add_special = true});
  const auto require = [&](const Json& id, Token own, const char* verb) {
    if (id != own)
      field.refuse(fmt::format(
          "must {} with this model's token {}, as /tokenize gives with add_special. If these ids "
          "are from LangChain's OpenAIEmbeddings, pass it check_embedding_ctx_length=False",
          verb, own));
  };
  if (const Json& ids = field.array(); !ids.empty() && !example.empty()) {
    if (example.front() == tokenizer.bos()) require(ids.front(), example.front(), "begin");
    if (example.back() == tokenizer.eos()) require(ids.back(), example.back(), "end");
  }
  return field.tokens(model.vocab());
}

Job read_embeddings(const Field& body, const ServedModel& model, bool openai) {
  const bool llama_field = !body["input"] && body["content"];
  const Field input = body[llama_field ? "content" : "input"];
  auto writer = std::make_unique<EmbeddingsWriter>(body, model, openai && !llama_field);
  Inputs inputs(body, model);
  const auto add = [&](const Field& one) {
    inputs.add(one, one.json().is_array() ? read_tokens(one, model)
                                          : inputs.encode(one, model.retrieval.prefix + one.text(),
                                                          {.add_special = true}));
  };
  const Json& given = input.json();
  if (!given.is_array() || (!given.empty() && given.front().is_number()))
    add(input);
  else
    for (size_t i = 0, count = Inputs::count(input); i < count; ++i) add(input.at(i));
  return inputs.finish(std::move(writer));
}

}  // namespace

Job read_openai_embeddings(const Field& body, const ServedModel& model) {
  return read_embeddings(body, model, true);
}

Job read_llama_embeddings(const Field& body, const ServedModel& model) {
  return read_embeddings(body, model, false);
}

// An OpenAI client whose base URL lacks its /v1 comes here too, and always names a model.
Job read_either_embeddings(const Field& body, const ServedModel& model) {
  return read_embeddings(body, model, static_cast<bool>(body["model"]));
}

}  // namespace tessera::retrieval
