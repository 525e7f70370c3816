// A dialect of the API reads a request into a Job, and words the Job's reply.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/api_error.h"
#include "server/generation.h"
#include "server/http.h"
#include "server/json.h"

namespace tessera {

// One request's reply, either whole or as server-sent events.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  virtual std::string whole(const std::vector<Delta>& choices, const Usage& usage) = 0;

  // `usage` has only the prompt's tokens yet.
  virtual std::string opening_events(const Usage& /*usage*/) { return {}; }
  virtual std::string events(const Delta& delta) = 0;
  virtual std::string closing_events(const Usage& usage) = 0;
  virtual std::string error_event(const ApiError& error) = 0;
};

std::string random_id(std::string_view prefix);
std::string named_event(std::string_view name, std::string_view json);

struct Job {
  GenerationRequest request;
  bool stream = false;
  std::unique_ptr<ReplyWriter> writer;
};

// These throw ApiError. The Job does not refer to `body`.
Job read_completion(const Field& body, const ServedModel& model);  // /v1/completions
Job read_chat(const Field& body, const ServedModel& model);        // /v1/chat/completions
Job read_response(const Field& body, const ServedModel& model);    // /v1/responses

// Runs the job until it ends or the client leaves. What is wrong with a request is thrown as
// ApiError from here, before a stream starts.
HttpResponse respond(Job job, const ServedModel& model, std::function<bool()> client_left);

}  // namespace tessera
