#include "interop/import/source_file.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"

#include <algorithm>

namespace dscheckpoint::interop {
namespace {

constexpr std::size_t most_open_files = 4;
constexpr const char* change_advice = "Wait until whatever writes it has finished, then save again";

[[noreturn]] void fail_changed(const aio::Path& path) {
  throw Error(Fault{.kind = ErrorKind::damaged,
                    .cause = "the source changed while it was being read",
                    .operation = "read",
                    .path = to_utf8(path),
                    .advice = change_advice});
}

} // namespace

std::shared_ptr<aio::File> OpenFiles::get(const aio::Path& path, const aio::FileStatus& expected) {
  const std::lock_guard lock(mutex_);
  for (const auto& file : recent_) {
    if (file->path().native() == path.native()) return file;
  }
  if (recent_.size() == most_open_files) recent_.pop_back();
  auto file = std::make_shared<aio::File>(context_, path, aio::Access::read);
  if (file->status() != expected) fail_changed(path);
  return recent_.emplace_front(std::move(file));
}

void SourceFile::read(std::uint64_t offset, std::span<std::byte> out) const {
  const std::shared_ptr<aio::File> file = files_.get(path_, status_);
  const auto read_in_steps = [&] {
    constexpr std::size_t step_bytes = std::size_t{16} << 20;
    for (std::size_t at = 0; at < out.size(); at += step_bytes) {
      files_.poll();
      file->read(offset + at, out.subspan(at, std::min(step_bytes, out.size() - at)));
    }
  };
  amending(read_in_steps, [](Fault& fault) {
    if (fault.kind != ErrorKind::damaged) return;
    fault.cause = "the source changed while it was being read: " + fault.cause;
    fault.advice = change_advice;
  });
}

void SourceFile::check_unchanged() const {
  if (aio::status_if_present(files_.context(), path_) != status_) fail_changed(path_);
}

} // namespace dscheckpoint::interop
