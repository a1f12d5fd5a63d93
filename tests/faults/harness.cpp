#include "faults/harness.hpp"

#include "aio/file.hpp"
#include "aio/paths.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <random>

namespace dscheckpoint::testing {
namespace {

aio::Context context_of(aio::Os& os) {
  return aio::Context({.os = std::shared_ptr<aio::Os>(std::shared_ptr<void>(), &os)});
}

void read_folder(aio::Context& context, const Path& folder, const std::string& prefix, Tree& tree) {
  for (const std::string& name : aio::list_directory(context, folder)) {
    const Path path = folder / name;
    const aio::FileStatus status = aio::path_status(context, path);
    if (status.type == aio::FileType::directory) {
      tree[prefix + name + "/"];
      read_folder(context, path, prefix + name + "/", tree);
    } else {
      aio::File file(context, path, aio::Access::read);
      tree[prefix + name] = file.read_text(0, status.size_bytes);
    }
  }
}

} // namespace

Tree read_tree(aio::Os& os, const Path& root) {
  aio::Context context = context_of(os);
  Tree tree;
  read_folder(context, root, "", tree);
  return tree;
}

void write_tree(aio::Os& os, const Path& root, const Tree& tree) {
  aio::Context context = context_of(os);
  for (const auto& [name, bytes] : tree) {
    const Path path = aio::tidy_path(root / name);
    if (name.ends_with('/')) {
      aio::check(os.make_directory(path), path);
      continue;
    }
    aio::File file(context, path, aio::Access::create);
    file.write(0, std::as_bytes(std::span(bytes)));
    file.close();
  }
}

std::string without_ids(const std::string& name) {
  constexpr std::size_t shortest_id = 12;
  std::string out;
  for (std::size_t at = 0; at < name.size();) {
    const std::size_t end = std::min(name.find_first_not_of("0123456789abcdef", at), name.size());
    const bool is_id = end - at >= shortest_id;
    out += is_id ? '#' : name[at];
    at = is_id ? end : at + 1;
  }
  return out;
}

Tree without_writer_marks(Tree tree) {
  std::erase_if(tree, [](const auto& entry) {
    return entry.first.find("/.dscheckpoint-writer-") != std::string::npos;
  });
  return tree;
}

std::multiset<std::string> names_in(const Tree& tree) {
  std::multiset<std::string> names;
  for (const auto& entry : without_writer_marks(tree)) names.insert(without_ids(entry.first));
  return names;
}

std::multiset<std::string> clearable_names_in(const Tree& tree) {
  Tree rest = tree;
  std::erase_if(rest, [&](const auto& entry) {
    const std::string& name = entry.first;
    const auto next = tree.upper_bound(name);
    return name.starts_with("run/step-") && name.ends_with('/') &&
           (next == tree.end() || !next->first.starts_with(name));
  });
  return names_in(rest);
}

std::string listing(const Tree& tree, const std::multiset<std::string>& except) {
  std::vector<std::string> names;
  std::ranges::set_difference(names_in(tree), except, std::back_inserter(names));
  std::string out;
  for (const std::string& name : names) out += " " + name;
  return out;
}

void in_parallel(std::size_t count, const std::function<void(std::size_t)>& work) {
  std::atomic<std::size_t> next = 0;
  const auto serve = [&] {
    for (std::size_t index = next++; index < count; index = next++) work(index);
  };
  std::thread second(serve);
  serve();
  second.join();
}

Workspace::Workspace() {
  const Path memory = aio::absolute_path("/dev/shm");
  std::random_device device;
  const std::string name = "dscheckpoint-" + std::to_string(device()) + "-faults";
  std::error_code unavailable;
  root_ = memory / name;
  if (std::filesystem::create_directory(root_, unavailable)) return;
  root_ = std::filesystem::temp_directory_path() / name;
  if (!std::filesystem::create_directory(root_)) throw std::runtime_error(name + " is taken");
}

Workspace::~Workspace() {
  std::error_code ignored;
  std::filesystem::remove_all(root_, ignored);
}

Tree Workspace::tree() const { return read_tree(*aio::native_os(), root_); }

void Workspace::reset(const Tree& tree) const {
  for (const auto& entry : std::filesystem::directory_iterator(root_)) {
    std::filesystem::remove_all(entry.path());
  }
  write_tree(*aio::native_os(), root_, tree);
}

std::shared_ptr<WatchedOs> watch_os(std::shared_ptr<aio::Os> inner, WatchedOs::Hook hook,
                                    unsigned shuffle_seed) {
  auto os = std::make_shared<WatchedOs>(std::move(inner));
  os->hook = std::move(hook);
  os->pace = shuffle_seed == 0 ? Pace::real : Pace::shuffled;
  os->shuffle_seed = shuffle_seed;
  os->simulates_direct_io = true;
  os->on_pause = [](std::chrono::milliseconds) {};
  return os;
}

std::shared_ptr<WatchedOs> watch_real_os(WatchedOs::Hook hook, unsigned shuffle_seed) {
  const auto skipping_syncs = [hook = std::move(hook)](const Event& event) {
    const Fate fate = hook ? hook(event) : Fate{};
    const bool is_sync = event.call == Call::sync || event.call == Call::sync_directory;
    return is_sync && !fate.report ? Fate::pretend() : fate;
  };
  return watch_os(aio::native_os(), skipping_syncs, shuffle_seed);
}

bool replaces_open_files() {
  static const bool answer = [] {
    const Workspace workspace;
    workspace.reset({{"old", ""}, {"new", ""}});
    aio::Context context({});
    const aio::File reader(context, workspace.root() / "old", aio::Access::read);
    return context.os().rename(workspace.root() / "new", reader.path(), true).ok();
  }();
  return answer;
}

Stride::Stride() {
  if (const char* setting = std::getenv("DSCHECKPOINT_SWEEP_STRIDE")) {
    step_ = static_cast<unsigned>(std::max(1, std::stoi(setting)));
  }
}

Findings::Findings() : watchdog_([this] { watch(); }) {}

Findings::~Findings() {
  {
    const std::lock_guard lock(mutex_);
    over_ = true;
  }
  ended_.notify_one();
  watchdog_.join();
}

void Findings::watch() {
  std::unique_lock lock(mutex_);
  for (unsigned seen = run_count_;; seen = run_count_) {
    if (ended_.wait_for(lock, std::chrono::seconds(60), [&] { return over_; })) return;
    if (seen != run_count_) continue;
    std::cerr << "This run hangs: " << run_ << '\n';
    std::abort();
  }
}

void Findings::begin(std::string run) {
  const std::lock_guard lock(mutex_);
  run_ = std::move(run);
  ++run_count_;
}

void Findings::add(const std::string& problem) {
  problems_[problem.substr(0, problem.find(':'))].push_back(run_ + ": " + problem);
}

void Findings::expect(bool holds, const std::string& problem) {
  if (!holds) add(problem);
}

std::string Findings::report() const {
  // Two examples of each kind, so that a common one cannot hide a rare one.
  std::string out;
  for (const auto& [kind, examples] : problems_) {
    out += examples.front() + "\n";
    if (examples.size() > 1) out += examples.back() + "\n";
    if (examples.size() > 2) out += "and so on, " + std::to_string(examples.size()) + " times\n";
  }
  return out;
}

} // namespace dscheckpoint::testing
