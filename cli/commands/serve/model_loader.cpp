#include "cli/commands/serve/model_loader.h"

#include <malloc.h>
#include <spdlog/spdlog.h>
#include <sys/mman.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <system_error>
#include <utility>

#include "cli/commands/serve/chat_template.h"
#include "cli/commands/serve/retrieval.h"
#include "kernels/device/gpu_backend.h"
#include "kernels/device/host.h"
#include "kernels/device/sleeper.h"
#include "runtime/model_digest.h"
#include "runtime/placement/plan.h"
#include "weights/file.h"

namespace tessera::cli {
namespace {

std::string name_of(const ServeOptions& options) {
  return options.aliases.empty() ? options.model.name() : options.aliases.front();
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

ServeOptions settled(ServeOptions options) {
  if (!options.fault.empty()) throw std::runtime_error(options.fault);
  if (options.log.verbosity > LogOptions().verbosity)
    options.defaults.others.fields["verbose"] = "true";
  check_cache_flags(options.cache);
  choose_devices(options.runner);
  options.runner.speculation = settle_speculation(options.speculation);
  return options;
}

// All that can fail without taking a device's memory.
struct Prepared {
  explicit Prepared(const ServeOptions& given)
      : options(settled(given)),
        files(options.model.open(options.runner.rope)),
        tokenizer(read_tokenizer(files)),
        summary(summarise_model(files, options.runner)),
        projector(options.projector, options.model, files) {
    if (summary.pooler.task == Task::kGenerate)
      chat_template =
          choose_template(files, options.chat_template_file, options.chat_template, tokenizer);
  }

  ServeOptions options;
  ModelFiles files;
  Tokenizer tokenizer;
  ModelSummary summary;
  Projector projector;
  std::optional<ChatTemplate> chat_template;
};

// An estimate, which errs towards more: with less, the model would be offloaded or refused.
bool has_room(const Prepared& prepared) {
  const ModelSummary& model = prepared.summary;
  const RunnerOptions& options = prepared.options.runner;
  constexpr size_t kMaxWorkingBytes = size_t{2} << 30;
  const size_t tokens = options.pool_tokens > 0 ? options.pool_tokens : options.fit_tokens;
  const size_t needed =
      model.weight_bytes + model.weight_bytes / 8 + tokens * model.cache_bytes_per_token +
      std::max(options.slots, 4) * (model.window_bytes + model.state_bytes) + kMaxWorkingBytes;
  const std::vector<std::string> all = device_names();
  const std::vector<std::string> asked = options.device.empty() ? all : split_list(options.device);
  const size_t encoder = prepared.projector.device_bytes(prepared.files, options.vision.tokens);
  if (!is_gpu(asked.front())) return needed + encoder <= cpu::Host().free_memory();
  size_t free = 0;
  for (int index = 0; is_gpu(all[index]); ++index)
    if (std::ranges::count(asked, all[index]) > 0) free += gpu::free_memory(index);
  return needed + (options.vision.on_cpu ? 0 : encoder) + options.spared_vram() <= free;
}

// Pages are locked as they are touched, so an unused KV cache or host table takes no RAM.
void lock_memory() {
  if (mlockall(MCL_CURRENT | MCL_ONFAULT) != 0)
    spdlog::warn("--mlock failed: {}; raise the limit with ulimit -l",
                 std::generic_category().message(errno));
}

struct CachedModel : LoadedModel {
  TierOptions tiers;
};

CachedModel load_weights(const Prepared& from) {
  const ServeOptions& options = from.options;
  LoadedModel loaded;
  Digest digest{};
  const auto load = [&](const RunnerOptions& runner) {
    loaded = load_model(from.files, runner);
    if (!options.cache.folder.empty()) digest = model_digest(from.files, runner, loaded);
  };
  from.projector.load(options.runner, [&](const RunnerOptions& runner) {
    load_with_drafter(options.speculation, options.model, from.files, runner, load);
  });
  TierOptions tiers =
      settle_tiers(options.cache, *loaded.runner->copier(), digest, loaded.description);
  return {std::move(loaded), std::move(tiers)};
}

std::optional<ChatTemplate> settle_template(const Prepared& from, const ImageEncoder* images) {
  const ServeOptions& options = from.options;
  if (images == nullptr || !options.chat_template_file.empty() || !options.chat_template.empty())
    return from.chat_template;
  return template_for_images(from.chat_template, images->shape().marker, from.files,
                             from.tokenizer);
}

struct Backend {
  Backend(const Prepared& from, const ServeOptions& options)
      : loaded(load_weights(from)),
        engine(*loaded.runner, loaded.tiers),
        served{.name = name_of(options),
               .engine = engine,
               .tokenizer = from.tokenizer,
               .chat_template = settle_template(from, loaded.images.get()),
               .created = std::time(nullptr),
               .defaults = settle_defaults(options.defaults, from.files),
               .labels = {options.aliases, options.tags,
                          std::filesystem::path(from.files.path()).filename()},
               .max_context = options.max_context,
               .fingerprint = kFingerprint,
               .images = loaded.images.get(),
               .retrieval = read_retrieval(from.files, from.summary.pooler)} {
    check_default_fields(served);
    if (options.lock_memory) lock_memory();
    log(options);
  }

  void log(const ServeOptions& options) const {
    if (std::cmp_less(served.context(), options.max_context))
      spdlog::warn(
          "--max-model-len is lowered to the {} tokens that the model and the KV cache allow",
          served.context());
    if (!options.ignored.empty()) spdlog::info("ignoring {}", options.ignored);
    if (gpu::backend_name().empty() && options.runner.gpu_layers > 0)
      spdlog::warn(
          "-ngl asks for a GPU, but this build has only the CPU: build with BACKEND=cuda or hip");
    for (const std::string& line : loaded.description) spdlog::info("{}", line);
    if (served.chat_template)
      for (const std::string& name : served.chat_template->unknown_names())
        spdlog::warn("the chat template uses {}, which tessera lacks: chats that need it will fail",
                     name);
  }

  CachedModel loaded;
  Engine engine;
  ServedModel served;
};

class FileLoader final : public ModelLoader {
 public:
  explicit FileLoader(ServeOptions options) : options_(std::move(options)) {}

  void prepare() override { prepared_ = std::make_unique<Prepared>(options_); }

  bool fits() override {
    if (backend_) return backend_->loaded.sleeper->has_room_to_wake(0);
    if (!prepared_) prepare();
    return has_room(*prepared_);
  }

  ModelPtr load() override {
    const Clock::time_point start = Clock::now();
    if (backend_) {
      backend_->loaded.sleeper->wake();
      spdlog::info("{} woke in {:.2f} s", name_of(options_), seconds_since(start));
    } else {
      if (!prepared_) prepare();
      if (options_.several.any()) spdlog::info("loading {}", name_of(options_));
      const std::unique_ptr<Prepared> prepared = std::move(prepared_);
      backend_ = std::make_shared<Backend>(*prepared, prepared->options);
    }
    return {backend_, &backend_->served};
  }

  bool sleep() override {
    const Clock::time_point start = Clock::now();
    Sleeper* const sleeper = backend_->loaded.sleeper;
    if (sleeper == nullptr) return false;
    const cpu::Host host;
    const size_t bytes = sleeper->host_bytes();
    if (bytes > 0 && bytes + host.total_memory() / kKeptFree > host.free_memory()) {
      spdlog::info("{} cannot sleep: it needs {} of RAM, and {} is free", name_of(options_),
                   format_bytes(bytes), format_bytes(host.free_memory()));
      return false;
    }
    backend_->engine.swap_out();
    sleeper->sleep();
    spdlog::info("{} went to sleep in {:.2f} s", name_of(options_), seconds_since(start));
    return true;
  }

  void unload() override {
    backend_.reset();
    malloc_trim(0);
    spdlog::info("{} is unloaded", name_of(options_));
  }

 private:
  static constexpr size_t kKeptFree = 8;  // Sleep leaves 1 / kKeptFree of the RAM to others.

  ServeOptions options_;
  std::unique_ptr<Prepared> prepared_;
  std::shared_ptr<Backend> backend_;
};

}  // namespace

ListedModel list_model(ServeOptions options) {
  ListedModel model{.name = name_of(options),
                    .labels = {options.aliases, options.tags},
                    .settings = options.settings,
                    .load_on_startup = options.load_on_startup};
  if (options.sleep_idle_seconds > 0)
    model.sleeps_after = std::chrono::seconds(options.sleep_idle_seconds);
  options.runner.may_sleep = options.several.any() || model.sleeps_after;
  model.loader = std::make_shared<FileLoader>(std::move(options));
  return model;
}

}  // namespace tessera::cli
