// Limits from made-up cgroup trees, and the ranks that share them.
#include "aio/os/linux/cgroup.hpp"

#include "unit/common.hpp"

namespace dscheckpoint::testing {
namespace {

using Texts = std::map<std::string, std::string>;

class CgroupTree {
public:
  CgroupTree(const std::string& membership, const std::string& mounts, const Texts& files) {
    put("proc/self/cgroup", membership);
    put("proc/self/mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts);
    for (const auto& [name, content] : files) put(name, content);
  }

  void put(const std::string& name, const std::string& content) const {
    fs::create_directories((scratch_ / name).parent_path());
    write_file(scratch_ / name, content);
  }

  // 0 for no limit.
  [[nodiscard]] std::uint64_t memory(aio::LocalRanks ranks = {}) const {
    return aio::cgroup_memory_share(root(), ranks).value_or(0);
  }
  [[nodiscard]] std::uint64_t cores() const { return aio::cgroup_cores(root()).value_or(0); }

private:
  [[nodiscard]] std::string root() const { return (scratch_ / ".").string(); }

  Scratch scratch_;
};

const std::string unified_mount = "30 22 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n";

TEST_CASE("the tightest limit of all ancestors counts under cgroup v2", "[cgroup]") {
  const CgroupTree tree("0::/job/step/own\n", unified_mount,
                        {{"cg/job/step/own/memory.max", "max\n"},
                         {"cg/job/step/own/cpu.max", "max 100000\n"},
                         {"cg/job/other/memory.max", "1\n"}});
  CHECK(tree.memory() == 0);
  CHECK(tree.cores() == 0);
  tree.put("cg/job/memory.max", "8000\n");
  tree.put("cg/job/step/memory.max", "9000\n");
  CHECK(tree.memory() == 8000);
  tree.put("cg/job/step/memory.high", "6000\n");
  CHECK(tree.memory() == 6000);
  tree.put("cg/job/cpu.max", "250000 100000\n");
  tree.put("cg/job/step/cpu.max", "400000 50000\n");
  CHECK(tree.cores() == 3);
}

TEST_CASE("each controller has its own hierarchy under cgroup v1", "[cgroup]") {
  const CgroupTree tree("5:cpuset:/a\n4:memory:/job/a:b\n3:cpu,cpuacct:/other/own\n0::/\n",
                        unified_mount + "31 22 0:27 / /v\\0401/mem rw - cgroup cgroup rw,memory\n"
                                        "32 22 0:28 / /cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
                                        "33 22 0:29 / /cpuset rw - cgroup cgroup rw,cpuset\n",
                        {{"v 1/mem/job/a:b/memory.limit_in_bytes", "9223372036854771712\n"},
                         {"v 1/mem/job/memory.limit_in_bytes", "5000\n"},
                         {"cpu/other/own/cpu.cfs_quota_us", "-1\n"},
                         {"cpu/other/own/cpu.cfs_period_us", "100000\n"},
                         {"cpu/other/cpu.cfs_quota_us", "50000\n"},
                         {"cpu/other/cpu.cfs_period_us", "100000\n"}});
  CHECK(tree.memory() == 5000);
  CHECK(tree.cores() == 1);
}

TEST_CASE("a container sees the limits of the part that is mounted", "[cgroup]") {
  const std::string mount = "31 22 0:27 /docker/box /mem ro - cgroup cgroup rw,memory\n";
  const Texts files{{"mem/memory.limit_in_bytes", "7000\n"},
                    {"mem/inner/memory.limit_in_bytes", "3000\n"}};
  CHECK(CgroupTree("4:memory:/docker/box\n", mount, files).memory() == 7000);
  CHECK(CgroupTree("4:memory:/docker/box/inner\n", mount, files).memory() == 3000);
  CHECK(CgroupTree("4:memory:/\n", mount, files).memory() == 7000);
  CHECK(CgroupTree("4:memory:/docker/boxer\n", mount, files).memory() == 0);
  CHECK(CgroupTree("0::/\n", unified_mount, {{"cg/memory.max", "2000\n"}}).memory() == 2000);
  CHECK(CgroupTree("0::/../out\n", unified_mount, {{"cg/memory.max", "2000\n"}}).memory() == 0);

  const CgroupTree in_pod("4:memory:/docker/box\n", mount, files);
  in_pod.put("mem/memory.stat", "cache 5\nhierarchical_memory_limit 4000\n");
  CHECK(in_pod.memory() == 4000);
}

TEST_CASE("a limit is divided among the ranks that its cgroup holds", "[cgroup]") {
  const CgroupTree slurm(
      "0::/job_9/step_0/task_2\n", unified_mount,
      {{"cg/job_9/memory.max", "8000\n"}, {"cg/job_9/step_0/task_2/cgroup.procs", "11\n12\n"}});
  CHECK(slurm.memory({.on_machine = 4}) == 2000);
  slurm.put("cg/job_9/step_0/task_2/memory.max", "1500\n");
  CHECK(slurm.memory({.on_machine = 4}) == 1500);
  CHECK(slurm.memory({.on_machine = 4, .in_task = 4}) == 375);

  const CgroupTree box("0::/\n", unified_mount,
                       {{"cg/memory.max", "8000\n"}, {"cg/cgroup.procs", "1\n"}});
  CHECK(box.memory({.on_machine = 4}) == 8000);
  box.put("cg/child/cgroup.procs", "2\n");
  CHECK(box.memory({.on_machine = 4}) == 2000);
}

TEST_CASE("launchers say how many ranks share the machine and the task", "[cgroup]") {
  const auto ranks = [](Texts variables) {
    const auto found = aio::local_ranks([&](const char* name) { return variables[name]; });
    return Shape{found.on_machine, found.in_task};
  };
  CHECK(ranks({}) == Shape{1, 1});
  CHECK(ranks({{"LOCAL_WORLD_SIZE", "0"}, {"SLURM_TASKS_PER_NODE", "many"}}) == Shape{1, 1});
  CHECK(ranks({{"OMPI_COMM_WORLD_LOCAL_SIZE", "6"}}) == Shape{6, 6});
  CHECK(ranks({{"SLURM_TASKS_PER_NODE", "4(x2),3"}, {"SLURM_NODEID", "1"}}) == Shape{4, 1});
  CHECK(ranks({{"SLURM_TASKS_PER_NODE", "4(x2),3"}, {"SLURM_NODEID", "2"}}) == Shape{3, 1});
  CHECK(ranks({{"SLURM_STEP_TASKS_PER_NODE", "2"}, {"SLURM_TASKS_PER_NODE", "8"}}) == Shape{2, 1});
  CHECK(ranks({{"SLURM_STEP_TASKS_PER_NODE", "8"}, {"LOCAL_WORLD_SIZE", "8"}}) == Shape{8, 1});
  CHECK(ranks({{"SLURM_STEP_TASKS_PER_NODE", "2"},
               {"LOCAL_WORLD_SIZE", "4"},
               {"TORCHELASTIC_RUN_ID", "none"}}) == Shape{8, 4});
}

} // namespace
} // namespace dscheckpoint::testing
