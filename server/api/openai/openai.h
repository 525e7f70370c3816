// What OpenAI's dialects have in common: the envelope of a completion, and errors.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "server/api/dialect.h"

namespace tessera::openai {

// A token's text or, if it is not UTF-8 by itself, "bytes:\xe2\x82".
std::string token_name(std::string_view bytes);

Json finish_reason(const Delta& delta);
Json timings(const Usage& usage);   // As llama-server gives them.
Json progress(const Delta& delta);  // Likewise. The delta must have some.

std::string error_body(const ApiError& error);

// Puts a dialect's choices into the envelope that all of them share.
class Writer : public ReplyWriter {
 public:
  std::string whole(const std::vector<Delta>& choices, const Usage& usage) final;
  std::string closing_events(const Usage& usage) final;
  std::string error_event(const ApiError& error) final;

  // llama-server's details, for a reply that is not streamed.
  void add_verbose(const Json& details) { verbose_ = dump(details); }

 protected:
  struct Names {
    std::string_view id_prefix, whole_object, chunk_object;
  };

  Writer(Names names, const Field& body, const ServedModel& model);

  virtual Json whole_choice(const Delta& choice) = 0;
  virtual std::string dump_choice(const Delta& choice);  // That, as text.
  // As an event. The last of a reply has `totals`.
  std::string chunk(const Json& choice, const std::optional<Usage>& totals = {}) const;
  std::string progress_chunk(const Json& choice, const Delta& delta) const;

 private:
  std::string opening(std::string_view object) const;

  Names names_;
  std::string model_, fingerprint_, verbose_;  // As JSON.
  int64_t created_;
  bool include_usage_;
};

}  // namespace tessera::openai
