#include "aio/os/linux/cgroup.hpp"

#include "base/numbers.hpp"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <vector>

namespace dscheckpoint::aio {
namespace {

using Limit = std::optional<std::uint64_t>;
using Lineage = std::vector<std::string>; // the folders of a cgroup and its ancestors, own first

std::vector<std::string> words_of(std::istream&& input) {
  return {std::istream_iterator<std::string>(input), {}};
}

// "max" and "-1" stand for no limit.
Limit limit_in(const std::vector<std::string>& words, std::size_t index = 0) {
  if (index >= words.size()) return std::nullopt;
  const std::string& word = words[index];
  std::uint64_t value = 0;
  const auto parsed = std::from_chars(word.data(), word.data() + word.size(), value);
  return parsed.ec == std::errc() && value > 0 ? Limit(value) : std::nullopt;
}

void tighten(Limit& tightest, const Limit& limit) {
  if (limit && (!tightest || *limit < *tightest)) tightest = limit;
}

bool lists_controller(const std::string& list, const std::string& controller) {
  return (',' + list + ',').find(',' + controller + ',') != std::string::npos;
}

// mountinfo writes a space in a path as \040.
std::string unescaped_path(std::string path) {
  for (std::size_t at = 0; at + 4 <= path.size(); ++at) {
    unsigned code = 0;
    if (path[at] == '\\' &&
        std::from_chars(&path[at + 1], &path[at + 4], code, 8).ec == std::errc())
      path.replace(at, 4, 1, static_cast<char>(code));
  }
  return path == "/" ? "" : path;
}

// The path of this process's cgroup in the v1 hierarchy of `controller`, or for "" in that of v2.
std::optional<std::string> own_cgroup(const std::string& root, const std::string& controller) {
  std::ifstream input(root + "/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(input, number, ':') &&
                                              std::getline(input, controllers, ':') &&
                                              std::getline(input, path);) {
    if (lists_controller(controllers, controller)) return path == "/" ? "" : path;
  }
  return std::nullopt;
}

// A mount shows the hierarchy from `mount_root` down, which in a container is seldom its top.
Lineage lineage_in_mount(const std::string& mount_point, const std::string& mount_root,
                         std::string path) {
  if ((path + '/').starts_with(mount_root + '/')) {
    path.erase(0, mount_root.size());
  } else if (!path.empty()) {
    return {}; // the mount shows another branch
  }
  if ((path + '/').starts_with("/../")) return {}; // outside the cgroup namespace
  Lineage lineage{mount_point + path};
  while (!path.empty()) {
    path.erase(path.rfind('/'));
    lineage.push_back(mount_point + path);
  }
  return lineage;
}

// One for each mount that may have files of `controller`.
std::vector<Lineage> lineages(const std::string& root, const std::string& controller) {
  std::ifstream mounts(root + "/proc/self/mountinfo");
  if (!mounts) return {{root + "/sys/fs/cgroup"}, {root + "/sys/fs/cgroup/" + controller}};
  std::vector<Lineage> found;
  for (std::string line; std::getline(mounts, line);) {
    // "ID PARENT DEVICE ROOT POINT OPTIONS... - TYPE SOURCE CONTROLLERS"
    const std::size_t dash = line.find(" - cgroup");
    if (dash == std::string::npos) continue;
    const std::vector<std::string> place = words_of(std::istringstream(line.substr(0, dash)));
    const std::vector<std::string> kind = words_of(std::istringstream(line.substr(dash + 3)));
    const bool unified = kind.front() == "cgroup2";
    if (place.size() < 5 || (!unified && !lists_controller(kind.back(), controller))) continue;
    if (const auto path = own_cgroup(root, unified ? "" : controller)) {
      found.push_back(
          lineage_in_mount(root + unescaped_path(place[4]), unescaped_path(place[3]), *path));
    }
  }
  return found;
}

bool is_slurm_task(const std::string& folder) {
  const std::string name = folder.substr(folder.rfind('/') + 1);
  return name.starts_with("task_") && name.find_first_not_of("0123456789", 5) == std::string::npos;
}

bool holds_one_process(const std::string& folder) {
  if (words_of(std::ifstream(folder + "/cgroup.procs")).size() != 1) return false;
  // That list leaves out the processes of child cgroups.
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->is_directory(error) || error) return false;
  }
  return !error;
}

Limit memory_limit_of(const std::string& folder) {
  Limit tightest;
  for (const char* name : {"/memory.max", "/memory.high", "/memory.limit_in_bytes"}) {
    tighten(tightest, limit_in(words_of(std::ifstream(folder + name))));
  }
  return tightest;
}

// v1 tells of a limit on an ancestor even where no mount shows that ancestor.
Limit hidden_memory_limit(const std::string& folder) {
  const std::vector<std::string> words = words_of(std::ifstream(folder + "/memory.stat"));
  const auto key = std::ranges::find(words, "hierarchical_memory_limit");
  const Limit inherited = limit_in(words, static_cast<std::size_t>(key - words.begin()) + 1);
  return inherited != memory_limit_of(folder) ? inherited : std::nullopt;
}

Limit quota_cores_of(const std::string& folder) {
  std::vector<std::string> words = words_of(std::ifstream(folder + "/cpu.max"));
  if (words.empty()) {
    for (const char* name : {"/cpu.cfs_quota_us", "/cpu.cfs_period_us"}) {
      std::ifstream(folder + name) >> words.emplace_back();
    }
  }
  const Limit quota = limit_in(words, 0);
  const Limit period = limit_in(words, 1);
  return quota && period ? Limit(divide_up(*quota, *period)) : std::nullopt;
}

} // namespace

std::optional<std::uint64_t> cgroup_memory_share(const std::string& root, const LocalRanks& ranks) {
  Limit share;
  const auto divide = [&](const Limit& limit, std::uint64_t holders) {
    if (limit) tighten(share, divide_up(*limit, holders));
  };
  for (const Lineage& lineage : lineages(root, "memory")) {
    const auto task = std::ranges::find_if(lineage, is_slurm_task);
    for (auto folder = lineage.begin(); folder != lineage.end(); ++folder) {
      const bool in_task = task != lineage.end() && folder <= task;
      const bool alone = folder == lineage.begin() && holds_one_process(*folder);
      divide(memory_limit_of(*folder), alone ? 1 : in_task ? ranks.in_task : ranks.on_machine);
    }
    if (!lineage.empty()) divide(hidden_memory_limit(lineage.back()), ranks.on_machine);
  }
  return share;
}

std::optional<std::uint64_t> cgroup_cores(const std::string& root) {
  Limit cores;
  for (const Lineage& lineage : lineages(root, "cpu")) {
    for (const std::string& folder : lineage) tighten(cores, quota_cores_of(folder));
  }
  return cores;
}

} // namespace dscheckpoint::aio
