// What the routes for embeddings and reranking share.
#pragma once

#include <string>
#include <vector>

#include "server/api/dialect.h"

namespace tessera::retrieval {

inline constexpr size_t kMaxInputs = 2048;  // As OpenAI allows.

// Builds a Job from a request's inputs. Every method throws ApiError, naming the field at fault.
class Inputs {
 public:
  Inputs(const Field& body, const ServedModel& model);

  static size_t count(const Field& list);  // From 1 to kMaxInputs.
  std::vector<Token> encode(const Field& field, const std::string& text,
                            EncodeOptions options) const;
  void add(const Field& field, std::vector<Token> tokens);
  Job finish(std::unique_ptr<ReplyWriter> writer);

 private:
  [[noreturn]] void refuse_length(const Field& field, const std::string& tokens) const;

  const ServedModel& model_;
  Job job_;
  size_t tokens_ = 0;
};

// For replies that are never streamed.
class WholeWriter : public ReplyWriter {
 public:
  using ReplyWriter::ReplyWriter;

  std::string events(const Delta& /*delta*/) final { return {}; }
  std::string closing_events(const Usage& /*usage*/) final { return {}; }
  std::string error_event(const ApiError& /*error*/) final { return {}; }
};

Json describe_usage(const Usage& usage);
void require_finite(const Delta& result);  // JSON has no other numbers.

}  // namespace tessera::retrieval
