#include "server/model_registry.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <future>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/json.h"
#include "server/api_error.h"

namespace tessera {
namespace {

constexpr std::chrono::milliseconds kDepartureCheck{200};
constexpr std::chrono::hours kLongestWait{1};

// Runs `work` without the lock, and returns what it throws.
std::exception_ptr attempt(std::unique_lock<std::mutex>& lock, const std::function<void()>& work) {
  std::exception_ptr error;
  lock.unlock();
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  lock.lock();
  return error;
}

std::string reason(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    return caught.what();
  }
}

}  // namespace

// One try at loading a model, which all requests that wait for it share.
struct ModelRegistry::Load {
  int waiting = 0;
  bool ordered = false;  // It goes ahead even if no request waits.
  bool quiet = false;    // Its caller reports a failure.
  bool done = false;
  std::exception_ptr error;
};

struct ModelRegistry::Entry : ListedModel {
  ModelState state = ModelState::kUnloaded;  // Never kLoading: `load` tells that.
  ModelPtr model;
  std::shared_ptr<Load> load;
  int users = 0;
  Clock::time_point last_used;
  bool failed = false;
  bool dismissed = false;  // To be unloaded once it is idle.
  bool listed = true;
  std::future<void> preparing;

  std::optional<Clock::time_point> sleep_time() const {
    if (state != ModelState::kLoaded || users > 0 || !sleeps_after) return std::nullopt;
    return last_used + *sleeps_after;
  }
};

ModelRegistry::ModelRegistry(RegistryOptions options) : options_(std::move(options)) {
  refresh();
  thread_ = std::thread([this] { run(); });
}

ModelRegistry::~ModelRegistry() {
  stop();
  thread_.join();
  for (const auto& entry : entries_)
    if (entry->preparing.valid()) entry->preparing.wait();
}

void ModelRegistry::refresh() {
  std::vector<ListedModel> models = options_.list();
  const Lock lock(mutex_);
  for (const auto& entry : entries_) {
    if (!entry->listed) continue;
    entry->listed = std::erase_if(models, [&](const ListedModel& model) {
                      return model.name == entry->name && model.settings == entry->settings;
                    }) > 0;
    entry->dismissed = entry->dismissed || !entry->listed;
  }
  for (ListedModel& model : models) {
    Entry& entry = *entries_.emplace_back(std::make_unique<Entry>(Entry{std::move(model)}));
    if (entry.load_on_startup) request_load(entry)->ordered = true;
  }
  ++changes_;
  work_.notify_one();
}

ModelRegistry::Entry& ModelRegistry::find(const std::string& name) const {
  if (!options_.by_name) return *entries_.front();
  std::vector<std::string_view> names;
  Entry* found = nullptr;
  Entry* last = nullptr;
  for (const auto& entry : entries_) {
    if (!entry->listed) continue;
    if (entry->name == name) return *entry;
    if (found == nullptr && std::ranges::count(entry->labels.aliases, name) > 0)
      found = entry.get();
    names.push_back(entry->name);
    last = entry.get();
  }
  if (name.empty() && names.size() == 1) found = last;
  if (found != nullptr) return *found;
  const std::string choice = fmt::format("The models are: {}.", fmt::join(names, ", "));
  if (name.empty()) throw ApiError(400, "'model' must name a model. " + choice, "model");
  throw ApiError(404, fmt::format("There is no model {}. {}", describe(name), choice), "model",
                 "model_not_found");
}

ModelStatus ModelRegistry::status_of(const Entry& entry) const {
  const bool loading = entry.load && entry.state != ModelState::kLoaded;
  return {entry.name, entry.labels, loading ? ModelState::kLoading : entry.state, entry.failed,
          entry.model};
}

ModelStatus ModelRegistry::status(const std::string& name) const {
  const Lock lock(mutex_);
  return status_of(find(name));
}

std::vector<ModelStatus> ModelRegistry::statuses() const {
  const Lock lock(mutex_);
  std::vector<ModelStatus> all;
  for (const auto& entry : entries_)
    if (entry->listed) all.push_back(status_of(*entry));
  return all;
}

bool ModelRegistry::takes_requests(const Entry& entry) const {
  return entry.state == ModelState::kLoaded && !entry.dismissed && &entry != yielding_;
}

// For one of the entry's users.
ModelPtr ModelRegistry::lease(Entry& entry) {
  const auto release = [this, &entry](const ServedModel* /*model*/) {
    const Lock lock(mutex_);
    entry.last_used = Clock::now();
    if (--entry.users > 0) return;
    ++changes_;
    work_.notify_one();
  };
  return {entry.model.get(), release};
}

ModelPtr ModelRegistry::try_acquire(const std::string& name) {
  Lock lock(mutex_);
  Entry& entry = find(name);
  if (!takes_requests(entry)) return nullptr;
  ++entry.users;
  lock.unlock();
  return lease(entry);
}

ModelPtr ModelRegistry::acquire(const std::string& name, const std::function<bool()>& client_left,
                                std::optional<bool> autoload) {
  if (ModelPtr model = try_acquire(name)) return model;
  Lock lock(mutex_);
  Entry& entry = find(name);
  if (!autoload.value_or(options_.autoload) && status_of(entry).state == ModelState::kUnloaded)
    throw ApiError(400, fmt::format("{} is not loaded: POST /models/load.", describe(entry.name)),
                   "model", "model_not_loaded");
  const std::string shown = describe(entry.name);
  const std::shared_ptr<Load> load = request_load(entry);
  ++load->waiting;
  while (!load_ended_.wait_for(lock, kDepartureCheck, [&] { return load->done; })) {
    if (!stopping_ && !client_left()) continue;
    --load->waiting;
    ++changes_;
    work_.notify_one();
    throw stopping_ ? shutting_down() : client_closed();
  }
  // The reason may name a file, which is not for clients to know.
  if (load->error)
    throw ApiError(500, fmt::format("{} could not be loaded. The server's log says why.", shown),
                   "model", "model_load_failed");
  lock.unlock();
  return lease(entry);
}

void ModelRegistry::load_now(const std::string& name) {
  Lock lock(mutex_);
  const std::shared_ptr<Load> load = request_load(find(name));
  load->ordered = load->quiet = true;
  load_ended_.wait(lock, [&] { return load->done; });
  if (load->error) std::rethrow_exception(load->error);
}

void ModelRegistry::load(const std::string& name) {
  const Lock lock(mutex_);
  Entry& entry = find(name);
  entry.dismissed = false;
  if (!takes_requests(entry)) request_load(entry)->ordered = true;
}

void ModelRegistry::unload(const std::string& name) {
  const Lock lock(mutex_);
  Entry& entry = find(name);
  entry.dismissed = entry.state != ModelState::kUnloaded || entry.load;
  if (entry.load) entry.load->ordered = false;
  ++changes_;
  work_.notify_one();
}

void ModelRegistry::stop() {
  std::vector<ModelPtr> models;
  {
    const Lock lock(mutex_);
    stopping_ = true;
    for (const auto& entry : entries_)
      if (entry->model) models.push_back(entry->model);
  }
  work_.notify_one();
  for (const ModelPtr& model : models) model->engine.stop();
}

std::shared_ptr<ModelRegistry::Load> ModelRegistry::request_load(Entry& entry) {
  if (entry.load) return entry.load;
  const auto load = std::make_shared<Load>();
  if (entry.state == ModelState::kUnloaded)  // A download must hold up no other model.
    entry.preparing = std::async(std::launch::async, [this, &entry] { prepare(entry); });
  else
    queue_.push_back(&entry);
  ++changes_;
  work_.notify_one();
  return entry.load = load;
}

void ModelRegistry::prepare(Entry& entry) {
  Lock lock(mutex_);
  if (const std::exception_ptr error = attempt(lock, [&] { entry.loader->prepare(); }))
    finish_load(entry, error);
  else
    queue_.push_back(&entry);
  ++changes_;
  work_.notify_one();
}

// All who wait become users at once, so the model cannot give way before it has served them.
void ModelRegistry::finish_load(Entry& entry, const std::exception_ptr& error) {
  const std::shared_ptr<Load> load = std::exchange(entry.load, nullptr);
  load->done = true;
  load->error = error;
  entry.failed = error != nullptr;
  entry.last_used = Clock::now();
  if (!error) entry.users += load->waiting;
  if (error && !load->quiet) spdlog::error("{} could not be loaded: {}", entry.name, reason(error));
  load_ended_.notify_all();
}

void ModelRegistry::run() {
  Lock lock(mutex_);
  while (!stopping_) {
    const uint64_t seen = changes_;
    if (unload_dismissed(lock) || serve_queue(lock) || sleep_idle(lock)) continue;
    Clock::time_point due = Clock::now() + kLongestWait;
    for (const auto& entry : entries_) due = std::min(due, entry->sleep_time().value_or(due));
    work_.wait_until(lock, due, [&] { return stopping_ || changes_ != seen; });
  }
}

// This and the next two are true if they did anything.
bool ModelRegistry::unload_dismissed(Lock& lock) {
  const auto found = std::ranges::find_if(entries_, [](const auto& entry) {
    return entry->dismissed && entry->users == 0 && !entry->load;
  });
  if (found == entries_.end()) return false;
  Entry& entry = **found;
  entry.dismissed = !entry.listed;
  if (entry.state != ModelState::kUnloaded)
    put_out(lock, entry, false);
  else if (!entry.listed)
    entries_.erase(found);
  return true;
}

bool ModelRegistry::serve_queue(Lock& lock) {
  if (queue_.empty()) return false;
  Entry& entry = *queue_.front();
  const auto leave_queue = [&] {
    queue_.pop_front();
    yielding_ = nullptr;
    return true;
  };
  if (entry.state == ModelState::kLoaded || (entry.load->waiting == 0 && !entry.load->ordered)) {
    finish_load(entry, nullptr);
    return leave_queue();
  }

  const auto loaded = std::ranges::count(entries_, ModelState::kLoaded, &Entry::state);
  bool fits = options_.max_loaded == 0 || loaded < options_.max_loaded;
  const bool alone = loaded == 0 && least_recent(ModelState::kSleeping, entry) == nullptr;
  if (fits && !alone) attempt(lock, [&] { fits = entry.loader->fits(); });
  if (fits) {
    yielding_ = nullptr;
    bring_in(lock, entry);
    return leave_queue();
  }
  // A model that sleeps still holds a little of the device, and much of the host.
  Entry* const victim =
      least_recent(loaded > 0 ? ModelState::kLoaded : ModelState::kSleeping, entry);
  if (victim->users > 0) {
    if (yielding_ == nullptr) yielding_ = victim;
    return false;
  }
  put_out(lock, *victim, loaded > 0);
  return true;
}

bool ModelRegistry::sleep_idle(Lock& lock) {
  const auto due = std::ranges::find_if(entries_, [now = Clock::now()](const auto& entry) {
    return entry->sleep_time().value_or(Clock::time_point::max()) <= now;
  });
  if (due == entries_.end()) return false;
  put_out(lock, **due, true);
  return true;
}

// An idle one, if there is any.
ModelRegistry::Entry* ModelRegistry::least_recent(ModelState state, const Entry& except) const {
  const auto rank = [](const Entry& entry) { return std::pair(entry.users > 0, entry.last_used); };
  Entry* least = nullptr;
  for (const auto& entry : entries_)
    if (entry->state == state && entry.get() != &except &&
        (least == nullptr || rank(*entry) < rank(*least)))
      least = entry.get();
  return least;
}

void ModelRegistry::bring_in(Lock& lock, Entry& entry) {
  ModelPtr model;
  const auto load = [&] { model = entry.loader->load(); };
  const bool asleep = entry.state == ModelState::kSleeping;
  std::exception_ptr error = attempt(lock, load);
  if (error && asleep) {  // Loaded anew, it makes do with the memory that there is.
    spdlog::warn("{} could not wake: {}", entry.name, reason(error));
    put_out(lock, entry, false);
    error = attempt(lock, load);
  }
  entry.state = error ? ModelState::kUnloaded : ModelState::kLoaded;
  entry.model = std::move(model);
  finish_load(entry, error);
}

// Meanwhile it counts as asleep, so a request for it joins the queue.
void ModelRegistry::put_out(Lock& lock, Entry& entry, bool may_sleep) {
  entry.state = ModelState::kSleeping;
  if (yielding_ == &entry) yielding_ = nullptr;
  bool asleep = false;
  if (may_sleep)
    if (const auto error = attempt(lock, [&] { asleep = entry.loader->sleep(); }))
      spdlog::warn("{} could not sleep: {}", entry.name, reason(error));
  if (asleep) return;
  ModelPtr model = std::move(entry.model);
  attempt(lock, [&] {
    model.reset();
    entry.loader->unload();
  });
  entry.state = ModelState::kUnloaded;
}

}  // namespace tessera
