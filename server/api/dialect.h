// A dialect of the API reads a request into a Job, and words the Job's reply.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/api/generation.h"
#include "server/api/json.h"
#include "server/api_error.h"
#include "server/http/http.h"

namespace tessera {

// One request's reply, either whole or as server-sent events.
class ReplyWriter {
 public:
  explicit ReplyWriter(std::string id) : id_(std::move(id)) {}
  virtual ~ReplyWriter() = default;

  const std::string& id() const { return id_; }

  virtual std::string whole(const std::vector<Delta>& choices, const Usage& usage) = 0;

  // `usage` has only the prompt's tokens yet.
  virtual std::string opening_events(const Usage& /*usage*/) { return {}; }
  virtual std::string events(const Delta& delta) = 0;
  virtual std::string progress_event(const Delta& /*delta*/) { return {}; }
  // For a stream that has been silent. Parsers of events drop a comment, so it does not reset the
  // idle timer of a client such as Codex: a dialect that has an event for this sends that.
  virtual std::string keep_alive() { return ": keep-alive\n\n"; }
  virtual std::string closing_events(const Usage& usage) = 0;
  virtual std::string error_event(const ApiError& error) = 0;

  // These two are for a dialect whose reply is one object that can be stored.
  virtual void add_members(const Json& /*members*/) {}
  std::function<void(const Json&)> on_whole_reply;

  std::optional<Usage> running_usage;  // While it streams, if the job asks for that.

 private:
  std::string id_;
};

std::string random_id(std::string_view prefix);
std::string named_event(std::string_view name, std::string_view json);
// Adds a member to the text of an object that has others. `json` goes in as it is, so it keeps long
// integers and needs no tree in memory.
std::string with_member(std::string object, std::string_view key, std::string_view json);

struct Job {
  GenerationRequest request;
  bool stream = false;
  bool running_usage = false;
  std::unique_ptr<ReplyWriter> writer;
};

// These throw ApiError. The Job does not refer to `body`.
Job read_completion(const Field& body, const ServedModel& model);  // /v1/completions
Job read_chat(const Field& body, const ServedModel& model);        // /v1/chat/completions
Job read_response(const Field& body, const ServedModel& model);    // /v1/responses

// These take a chat completion's body, and return JSON.
std::string apply_template(const Field& body, const ServedModel& model);
std::string count_chat_tokens(const Field& body, const ServedModel& model);

// Follows the job's generation until it ends or the client leaves. A failure is thrown as ApiError,
// or in a stream ends it.
HttpResponse respond(Job job, const std::shared_ptr<Generation>& generation,
                     std::function<bool()> client_left);

}  // namespace tessera
