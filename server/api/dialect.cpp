#include "server/api/dialect.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <random>
#include <typeinfo>
#include <utility>

namespace tessera {
namespace {

// How long a request that has had no token since `last_news` waits before it looks at its
// connection. A token wakes it at once. A full queue that kept the shortest pace would starve the
// engine.
std::chrono::milliseconds until_departure_check(Clock::time_point last_news) {
  using std::chrono::milliseconds;
  const auto silence = std::chrono::ceil<milliseconds>(Clock::now() - last_news);
  return std::clamp(silence / 4, milliseconds(20), milliseconds(500));
}

// Proxies and clients drop a stream that is silent, as in a queue or a long prefill.
constexpr std::chrono::seconds kLongestSilence{2};

std::string collect(Generation& generation, ReplyWriter& writer,
                    const std::function<bool()>& client_left) {
  std::vector<Delta> choices(generation.choices());
  while (!generation.done()) {
    if (client_left()) throw client_closed();
    for (Delta& delta : generation.next(until_departure_check(generation.last_news()))) {
      Delta& choice = choices[delta.choice];
      choice.append(std::move(delta));
    }
  }
  return writer.whole(choices, generation.usage());
}

void stream(Generation& generation, ReplyWriter& writer, const std::function<bool()>& client_left,
            const HttpWrite& write) {
  try {
    if (!write(writer.opening_events(generation.usage()))) return;
    Clock::time_point last_write = Clock::now();
    while (!generation.done()) {
      std::string events;
      const std::vector<Delta> deltas =
          generation.next(until_departure_check(generation.last_news()));
      if (writer.running_usage) writer.running_usage = generation.usage();
      for (const Delta& delta : deltas)
        events += delta.progress ? writer.progress_event(delta) : writer.events(delta);
      if (generation.done()) events += writer.closing_events(generation.usage());
      if (events.empty() && Clock::now() - last_write >= kLongestSilence)
        events = writer.keep_alive();
      if (events.empty() ? client_left() : !write(events)) return;
      if (!events.empty()) last_write = Clock::now();
    }
  } catch (const ApiError& error) {
    write(writer.error_event(error));
  } catch (const std::exception& error) {
    generation.note_failure(typeid(error).name());
    write(writer.error_event(unexpected(error)));
  }
}

}  // namespace

std::string random_id(std::string_view prefix) {
  std::random_device source;
  return fmt::format("{}{:08x}{:08x}{:08x}{:08x}", prefix, source(), source(), source(), source());
}

std::string named_event(std::string_view name, std::string_view json) {
  return fmt::format("event: {}\ndata: {}\n\n", name, json);
}

std::string with_member(std::string object, std::string_view key, std::string_view json) {
  object.back() = ',';
  object.reserve(object.size() + key.size() + json.size() + std::size(R"("":})"));
  object.append("\"").append(key).append("\":").append(json).append("}");
  return object;
}

HttpResponse respond(Job job, const std::shared_ptr<Generation>& generation,
                     std::function<bool()> client_left) {
  if (!job.stream) return {.body = collect(*generation, *job.writer, client_left)};
  if (job.running_usage) job.writer->running_usage.emplace();
  return {
      .content_type = "text/event-stream",
      .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}},
      .stream = [generation, writer = std::shared_ptr(std::move(job.writer)),
                 client_left = std::move(client_left)](
                    const HttpWrite& write) { stream(*generation, *writer, client_left, write); },
  };
}

}  // namespace tessera
