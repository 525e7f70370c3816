// Reranking, as Cohere, Jina and llama-server have it, and as Text Embeddings Inference (TEI) does.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>

#include "server/api/retrieval/inputs.h"
#include "server/api/retrieval/retrieval.h"
#include "server/api/unsupported_fields.h"

namespace tessera::retrieval {
namespace {

constexpr EncodeOptions kAsText{.parse_special = false};

// One logit, or those of "yes" and "no".
float logit_of(const Delta& result) {
  const std::vector<float>& logits = result.pooled;
  return logits.size() == 1 ? logits[0] : logits[0] - logits[1];
}

class RerankWriter final : public WholeWriter {
 public:
  RerankWriter(const Field& body, const ServedModel& model, bool tei,
               std::vector<std::string> texts)
      : WholeWriter(random_id("rerank-")),
        model_(model.name),
        tei_(tei),
        raw_scores_(body["raw_scores"].flag(model.retrieval.raw_scores)),
        top_n_(body["top_n"].integer(0, INT64_MAX, 0)) {
    if (body[tei ? "return_text" : "return_documents"].flag(false)) texts_ = std::move(texts);
  }

  std::string whole(const std::vector<Delta>& choices, const Usage& usage) override {
    std::ranges::for_each(choices, require_finite);
    std::vector<size_t> order(choices.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](size_t i) { return std::pair(-logit_of(choices[i]), i); });
    if (top_n_ > 0 && top_n_ < order.size()) order.resize(top_n_);
    Json results = Json::array();
    for (const size_t index : order)
      results.push_back(describe_result(index, logit_of(choices[index])));
    if (tei_) return dump(results);
    return dump({{"id", id()},
                 {"object", "list"},
                 {"model", model_},
                 {"results", std::move(results)},
                 {"usage", describe_usage(usage)}});
  }

 private:
  Json describe_result(size_t index, double logit) const {
    Json result = {
        {"index", index},
        {tei_ ? "score" : "relevance_score", raw_scores_ ? logit : 1 / (1 + std::exp(-logit))}};
    if (!texts_.empty()) (tei_ ? result : result["document"])["text"] = texts_[index];
    return result;
  }

  std::string model_;
  bool tei_;
  bool raw_scores_;
  size_t top_n_;                    // 0: all.
  std::vector<std::string> texts_;  // Empty unless the reply repeats them.
};

// A client's text is marked, so that it gives no control token.
MarkedText fill(std::string_view prompt, const Field& body, std::string_view document) {
  // Qwen3-Reranker's own, for which a request may give another.
  constexpr std::string_view kInstruction =
      "Given a web search query, retrieve relevant passages that answer the query";
  std::vector<std::pair<std::string_view, std::string_view>> blanks = {
      {"{query}", body["query"].text()}, {"{document}", document}};
  if (const Field given = body["instruction"]) blanks.emplace_back(kInstruction, given.text());
  MarkedText text;
  for (;;) {
    const auto place = [&](const auto& blank) { return prompt.find(blank.first); };
    const auto next = std::ranges::min(blanks, {}, place);
    const size_t at = place(next);
    text.append(prompt.substr(0, at));
    if (at == std::string_view::npos) return text;
    text.append(next.second, Mark::kLiteral);
    prompt.remove_prefix(at + next.first.size());
  }
}

}  // namespace

Job read_rerank(const Field& body, const ServedModel& model) {
  refuse_any_of(body, {"rank_fields"});
  const Tokenizer& tokenizer = model.tokenizer;
  const std::string& prompt = model.retrieval.rerank_prompt;
  if (prompt.empty()) refuse_any_of(body, {"instruction"});
  const bool tei = !body["documents"] && body["texts"];
  const Field documents = body[tei ? "texts" : "documents"];
  const auto most = static_cast<size_t>(body["max_tokens_per_doc"].integer(1, INT32_MAX, 0));

  Inputs inputs(body, model);
  const std::vector<Token> query = inputs.encode(body["query"], body["query"].text(), kAsText);
  std::vector<std::string> texts;
  for (size_t i = 0, count = Inputs::count(documents); i < count; ++i) {
    const Field field = documents.at(i);
    std::string text =
        texts.emplace_back((field.json().is_object() ? field["text"] : field).text());
    std::vector<Token> document = inputs.encode(field, text, kAsText);
    if (most > 0 && document.size() > most) {
      document.resize(most);
      text = tokenizer.decode(document);
    }
    inputs.add(field, prompt.empty() ? tokenizer.join_pair(query, document)
                                     : tokenizer.encode(fill(prompt, body, text)));
  }
  return inputs.finish(std::make_unique<RerankWriter>(body, model, tei, std::move(texts)));
}

}  // namespace tessera::retrieval
