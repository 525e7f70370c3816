// One request on the engine, from start to end.
#pragma once

#include <chrono>
#include <stdexcept>
#include <utility>
#include <vector>

#include "scheduler/engine.h"

namespace tessera::cli {

// Every update of every choice, in order. Throws if one fails.
inline std::vector<Update> run_request(Engine& engine, Request request) {
  std::vector<Update> updates;
  for (Stream stream = engine.submit(std::move(request)); !stream.done();)
    for (Update& update : stream.wait(std::chrono::hours(1))) {
      if (update.outcome && update.outcome->finish == Finish::kError)
        throw std::runtime_error(update.outcome->error);
      updates.push_back(std::move(update));
    }
  return updates;
}

}  // namespace tessera::cli
