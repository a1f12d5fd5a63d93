#include "interop/import/source_file.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"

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

std::shared_ptr<aio::File> OpenFiles::get(const aio::Path& path, const aio::FileStatus& expected,
                                          aio::Caching caching) {
  const std::lock_guard lock(mutex_);
  for (const auto& [opened_for, file] : recent_) {
    if (opened_for == caching && file->path().native() == path.native()) return file;
  }
  if (recent_.size() == most_open_files) recent_.pop_back();
  auto file = std::make_shared<aio::File>(context_, path, aio::Access::read, caching);
  if (file->status() != expected) fail_changed(path);
  return recent_.emplace_front(caching, std::move(file)).second;
}

std::size_t SourceFile::read_some(std::uint64_t offset, std::span<std::byte> out) const {
  constexpr std::size_t least_direct_bytes = std::size_t{256} << 10;
  constexpr std::size_t direct_bytes = std::size_t{4} << 20;
  constexpr std::size_t buffered_bytes = std::size_t{16} << 20;
  const std::uint64_t first = round_down(offset);
  const std::uint64_t end =
      std::min({round_up(offset + out.size()), first + direct_bytes, round_down(size_bytes())});
  if (files_.bulk() == aio::Caching::buffered || end < first + least_direct_bytes) {
    out = out.first(std::min(out.size(), buffered_bytes));
    files_.get(path_, status_)->read(offset, out);
    return out.size();
  }
  const aio::BufferPool::Loan loan(files_.context().buffer_pool(), direct_bytes);
  const std::span pages = loan.buffer.bytes().first(end - first);
  files_.get(path_, status_, aio::Caching::direct)->read(first, pages);
  const std::span wanted =
      pages.subspan(offset - first, std::min<std::uint64_t>(out.size(), end - offset));
  std::ranges::copy(wanted, out.begin());
  return wanted.size();
}

void SourceFile::read(std::uint64_t offset, std::span<std::byte> out) const {
  const auto read_in_steps = [&] {
    for (std::size_t at = 0; at < out.size(); at += read_some(offset + at, out.subspan(at))) {
      files_.poll();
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
