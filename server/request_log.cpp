#include "server/request_log.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <chrono>

#include "server/api/dialect.h"

namespace tessera {
namespace {

constexpr size_t kMaxQuotedBytes = 200;

std::string draft_fields(const Usage& usage) {
  if (usage.drafted_tokens == 0) return {};
  return fmt::format(" drafted={} accepted={}", usage.drafted_tokens, usage.accepted_tokens);
}

std::string generation_fields(const Generation& generation) {
  const Usage usage = generation.usage();
  return fmt::format(
      " finish={} prompt={} cached={} generated={} queue_ms={:.1f} first_token_ms={:.1f}"
      " prompt_per_second={:.1f} generated_per_second={:.1f}{}",
      generation.result(), usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens,
      usage.timings.queue_ms, usage.timings.first_token_ms, usage.prompt_per_second(),
      usage.generated_per_second(), draft_fields(usage));
}

}  // namespace

RequestLog::RequestLog(std::string_view route) : route(route), id(random_id("req_")) {}

void RequestLog::quote(std::string_view name, std::string_view text) {
  quoted += fmt::format(" {}={:?}{}", name, text.substr(0, kMaxQuotedBytes),
                        text.size() > kMaxQuotedBytes ? "..." : "");
}

RequestLog::~RequestLog() {
  if (cause.empty() && generation) cause = generation->failure();
  const std::chrono::duration<double, std::milli> took = Clock::now() - start;
  const spdlog::level::level_enum usual = silent ? spdlog::level::debug : spdlog::level::info;
  spdlog::log(status == 500 || !cause.empty() ? spdlog::level::err : usual,
              "id={} route={} status={}{}{}{}{} total_ms={:.1f}{}", id, route, status,
              code.empty() ? "" : " code=", code, quoted,
              generation ? generation_fields(*generation) : "", took.count(),
              cause.empty() ? "" : fmt::format(R"( cause="{}")", cause));
}

}  // namespace tessera
