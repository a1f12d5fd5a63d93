#include "app/command.hpp"
#include "app/json_fields.hpp"
#include "base/text.hpp"
#include "dscheckpoint/files.hpp"

namespace dscheckpoint::cli {
namespace {

using Path = std::filesystem::path;

constexpr const char* verify_details = R"(
Reads past the page cache, goes on after a fault, and lists each damaged block with its
file, offset and tensors. The exit code is that of the gravest fault found.

Examples:
  dscheckpoint verify gpt2.ckpt
  dscheckpoint verify --recursive runs/ --json
)";

std::vector<Path> checkpoints_below(const Path& root, const IoOptions& io, Report& report) {
  std::vector<Fault> faults;
  std::vector<Path> found = find_checkpoints(root, faults, io);
  // A scheduled check of the wrong folder must not pass for a clean one.
  if (found.empty() && faults.empty()) {
    faults.push_back({.kind = ErrorKind::incomplete,
                      .cause = "there is no checkpoint in or below this folder",
                      .path = to_utf8(root),
                      .advice = "Check the path"});
  }
  report.add_faults(faults);
  return found;
}

std::string_view status_of(const VerifyReport& result) {
  return result.ok() ? "ok" : to_string(gravest_kind(result.faults));
}

std::string summary(const VerifyReport& result) {
  if (result.ok()) {
    return text("ok, {}, {}, {} checked", counted(result.tensor_count, "tensor"),
                counted(result.shard_count, "shard"), human_size(result.bytes_checked));
  }
  const std::string faults = counted(result.faults.size(), "fault");
  switch (gravest_kind(result.faults)) {
  case ErrorKind::damaged: return text("DAMAGED, {}", faults);
  case ErrorKind::incomplete: return "INCOMPLETE";
  default: return text("NOT VERIFIED, {}", faults);
  }
}

void write_result(json::Writer& out, const Path& path, const VerifyReport& result) {
  out.begin_object();
  out.key("path").string(to_utf8(path));
  out.key("ok").boolean(result.ok());
  out.key("status").string(status_of(result));
  out.key("tensor_count").whole(result.tensor_count);
  out.key("shard_count").whole(result.shard_count);
  out.key("blocks_checked").whole(result.blocks_checked);
  out.key("bytes_checked").whole(result.bytes_checked);
  write_json(out.key("statistics"), result.statistics);
  write_json(out.key("faults"), result.faults);
  out.end_object();
}

class Verify final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("PATH...", 1, Syntax::any_number);
    syntax.details = verify_details;
    syntax.flag("--recursive", "Verify every checkpoint in or below each PATH", recursive_);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    const std::vector<Path> paths = choose(operands, io, report);
    json::Writer results;
    results.begin_array();
    std::uint64_t sound_count = 0;
    std::uint64_t bytes_checked = 0;
    for (const Path& path : paths) {
      stop_if_signalled();
      const VerifyReport result = verify(path, io);
      report.add_statistics(result.statistics);
      report.add_faults(result.faults);
      write_result(results, path, result);
      sound_count += result.ok() ? 1 : 0;
      bytes_checked += result.bytes_checked;
      const bool timed = result.ok() && paths.size() == 1;
      report.line(text("{}: {}{}", to_utf8(path), summary(result),
                       timed ? ", " + report.timing(bytes_checked) : ""));
    }
    results.end_array();
    report.field("checkpoints", std::move(results));
    if (paths.size() > 1) {
      report.line(text("{} of {} checkpoints ok, {} checked, {}", sound_count, paths.size(),
                       human_size(bytes_checked), report.timing(bytes_checked)));
    }
  }

private:
  std::vector<Path> choose(const std::vector<std::string>& operands, const IoOptions& io,
                           Report& report) const {
    std::vector<Path> named = expand_paths(operands);
    if (!recursive_) return named;
    std::vector<Path> paths;
    for (const Path& root : named) {
      for (Path& path : checkpoints_below(root, io, report)) paths.push_back(std::move(path));
    }
    return paths;
  }

  bool recursive_ = false;
};

} // namespace

std::unique_ptr<Command> verify_command() { return std::make_unique<Verify>(); }

} // namespace dscheckpoint::cli
