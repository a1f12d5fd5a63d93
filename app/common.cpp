#include "app/common.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr std::string_view overview_footer = R"(
Examples:
  dscheckpoint save models/gpt2 gpt2.ckpt
  dscheckpoint verify gpt2.ckpt
  dscheckpoint load gpt2.ckpt restored/

Exit codes:
  0 done    1 damaged    2 wrong usage, or the destination exists
  3 no committed checkpoint there    4 the OS failed    128+N stopped by signal N

'dscheckpoint COMMAND --help' lists a command's options. --version prints the version.
)";

} // namespace

std::string overview() {
  std::string out = "Checksummed, atomic checkpoints at the speed of the disk.\n\n"
                    "Usage: dscheckpoint COMMAND [OPTIONS] ARGUMENTS\n\nCommands:\n";
  for (const CommandEntry& entry : all_commands()) {
    out += text("  {:<12}{}\n", entry.name, entry.summary);
  }
  return out + std::string(overview_footer);
}

void declare_common(Syntax& syntax, IoOptions& io, Report& report) {
  syntax.flag("--json", "Print one JSON object, on failure too", report.json);
  syntax.flag("--quiet", "Print no progress and no result; errors still show", report.quiet);
  syntax.heading = "I/O engine";
  syntax.value("--backend", "NAME", "auto (the default), uring, threads or iocp",
               [&io](const std::string& name) {
                 const std::optional<Backend> backend = parse_backend(name);
                 if (!backend) refuse("{} is not one of auto, uring, threads, iocp", quote(name));
                 io.backend = *backend;
               });
  syntax.value("--block-size", "SIZE", "Bytes in a block: 4K to 64M, in steps of 4K (1M)",
               [&io](const std::string& spelling) {
                 const std::uint64_t size_bytes = parse_size(spelling);
                 check_limit("the block size", size_bytes, limits::max_block_bytes);
                 io.block_size_bytes = static_cast<std::size_t>(size_bytes);
               });
  syntax.count("--queue-depth", "Transfers in flight (0 chooses)", io.queue_depth);
  syntax.count("--threads", "Worker threads (0 chooses)", io.threads);
  syntax.flag("--no-direct", "Go through the page cache", io.direct_io, false);
  syntax.flag("--lock-memory", "Keep the buffers out of swap", io.lock_memory);
  syntax.flag("--single-submit", "Submit each transfer by itself", io.batch_submit, false);
  syntax.flag("--lock-step", "Let a full queue empty before refilling it", io.overlap, false);
}

Syntax syntax_of(const CommandEntry& entry) {
  Syntax syntax;
  entry.make()->declare(syntax);
  return syntax;
}

Syntax common_syntax() {
  Syntax syntax;
  IoOptions io;
  Report report;
  declare_common(syntax, io, report);
  return syntax;
}

} // namespace dscheckpoint::cli
