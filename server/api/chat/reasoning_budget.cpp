#include "server/api/chat/reasoning_budget.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/token_filter.h"
#include "text/reply/harmony.h"

namespace tessera {
namespace {

constexpr int kUnlimited = std::numeric_limits<int>::max();

// Reads the reasoning as if it were the answer.
ReplyFormat format_of_calls(ReplyFormat format) {
  format.syntax = {.calls = format.calls_in_reasoning ? format.syntax.calls : nullptr};
  format.start = ReplyStart::kAnswer;
  format.parallel_calls = format.calls_after_text = true;
  return format;
}

bool allows(std::span<const uint32_t> mask, Token token) {
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

class ReasoningBudget final : public Constraint {
 public:
  struct Rules {
    Tokenizer tokenizer;
    ReplyFormat format;
    int budget;
    std::vector<Token> ending;  // Any message, the closing tag, and any header of the answer.
    size_t header_start;        // In `ending`.
  };

  // The reply obeys `other` too, unless it is null.
  ReasoningBudget(Rules rules, const Constraint* other)
      : rules_(std::make_shared<Rules>(std::move(rules))),
        other_(other),
        parser_(rules_->format),
        calls_(format_of_calls(rules_->format)) {}

  std::unique_ptr<Constraint> clone() const override {
    return std::make_unique<ReasoningBudget>(*this);
  }

  void accept(Token token) override {
    if (other_) other_->accept(token);
    if (answering_) return;
    if (must_end() && token == rules_->ending[forced_]) ++forced_;
    const bool was_reasoning = parser_.reasoning();
    const std::string_view bytes = rules_->tokenizer.bytes(token);
    parser_.note_token(bytes);
    const bool spoke = !parser_.push(bytes).empty();
    follow_calls(bytes);
    ++tokens_;
    answering_ = forced_ == rules_->ending.size() ||
                 (!closed_by_force() && !parser_.reasoning() && (was_reasoning || spoke));
  }

  void allow(std::span<uint32_t> mask) override {
    other_.allow(mask);
    if (!must_end()) return;
    // A grammar may first need the rest of a character. A list of tokens or words gives way.
    const Token next = rules_->ending[forced_];
    if (rules_->format.enforced && !allows(mask, next)) return;
    std::ranges::fill(mask, 0);
    mask[next / 32] = 1U << next % 32;
  }

  int free_tokens() const override {
    const int own = answering_ ? kUnlimited : std::max(rules_->budget - tokens_, 0);
    return other_ ? std::min(own, other_->free_tokens()) : own;
  }

  std::vector<Token> forced(int most) override {
    if (must_end()) return rest_of_ending(most);
    if (!other_) return {};
    return other_->forced(answering_ ? most : std::min(most, rules_->budget - tokens_));
  }

 private:
  // As far as a grammar lets it come.
  std::vector<Token> rest_of_ending(int most) const {
    std::vector<Token> tokens;
    const OwnedConstraint grammar(rules_->format.enforced ? other_.get() : nullptr);
    std::vector<uint32_t> mask(grammar ? mask_words(rules_->tokenizer.size()) : 0);
    for (const Token token : std::span(rules_->ending).subspan(forced_)) {
      if (std::ssize(tokens) >= most) break;
      if (grammar) {
        grammar->allow(mask);
        if (!allows(mask, token)) break;
        grammar->accept(token);
      }
      tokens.push_back(token);
    }
    return tokens;
  }

  bool used_up() const { return tokens_ >= rules_->budget; }
  bool closed_by_force() const { return forced_ >= rules_->header_start; }
  bool must_end() const {
    return !answering_ && (closed_by_force() || (parser_.reasoning() && used_up() && !calling_));
  }

  // A model may go from its reasoning straight to its calls, which the closing tag would break or
  // turn into reasoning. So the tag waits for calls that began within the budget, until text
  // follows.
  void follow_calls(std::string_view bytes) {
    const bool only_calls = std::ranges::all_of(calls_.push(bytes), [](const ReplyPart& part) {
      return part.kind == ReplyPart::Kind::kCall;
    });
    calling_ = calls_.ends_with_call() && (!used_up() || (calling_ && only_calls));
    if (calls_.ended()) calls_ = ReplyParser(format_of_calls(rules_->format));
  }

  std::shared_ptr<const Rules> rules_;
  OwnedConstraint other_;
  ReplyParser parser_;
  ReplyParser calls_;
  int tokens_ = 0;
  size_t forced_ = 0;  // Of the ending's tokens.
  bool calling_ = false;
  bool answering_ = false;
};

}  // namespace

Field find_reasoning_budget(const Field& body) {
  const Field thinking = body["thinking"];  // Anthropic's. Other clients make it a flag.
  const Field& parent = thinking && thinking.json().is_object() ? thinking : body;
  for (const Field& field :
       {body["reasoning_budget_tokens"], body["thinking_budget_tokens"],
        body["thinking_token_budget"], parent["budget_tokens"], body["budget_tokens"]})
    if (field && field.json() != -1) return field;
  static const Json nothing = Json::object();
  return Field::of(nothing)["budget_tokens"];
}

void limit_reasoning(const Field& body, const RequestDefaults& usual, const Tokenizer& tokenizer,
                     GenerationRequest& request) {
  const auto budget =
      static_cast<int>(find_reasoning_budget(body).integer(-1, kUnlimited, usual.reasoning_budget));
  if (budget < 0 || request.format.syntax.reasoning_close.empty()) return;

  const Field message = body["reasoning_budget_message"];
  std::vector<Token> ending =
      encode_phrase(message, message ? message.text() : usual.reasoning_budget_message, tokenizer);
  const auto add = [&](std::string_view tags) {
    for (const Token token : tokenizer.encode(tags)) ending.push_back(token);
  };
  const ReplySyntax& syntax = request.format.syntax;
  add(syntax.reasoning_close);
  const size_t header_start = ending.size();
  // Or the next message could be more reasoning. With tools it may be a call, so the model chooses.
  if (syntax.harmony && syntax.calls == nullptr) {
    add(harmony::kNextMessage);
    add(harmony::kFinalHeader);
  }
  Request& work = request.work;
  work.constraint = std::make_shared<ReasoningBudget>(
      ReasoningBudget::Rules{tokenizer, request.format, budget, std::move(ending), header_start},
      work.constraint.get());
}

}  // namespace tessera
