// What the reader of OpenAI's /v1/responses tells its writer.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "server/api/dialect.h"

namespace tessera::responses {

// A model knows only functions, in one flat list. This is what the client calls one of them.
struct ClientTool {
  std::string name;
  std::string group;    // Its namespace, if it is in one.
  bool custom = false;  // It takes free text, which the function has as its argument "input".
};

using ClientTools = std::map<std::string, ClientTool>;  // By the name that the model knows.

// `settings` are the request's fields that a response repeats.
std::unique_ptr<ReplyWriter> make_writer(Json settings, ClientTools tools,
                                         const ServedModel& model);

}  // namespace tessera::responses
