#include "interop/import/source_file.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/shard_reader.hpp"

#include <algorithm>

namespace dscheckpoint::interop {
namespace {

constexpr std::size_t most_open_files = 4;
constexpr const char* change_advice = "Wait until whatever writes it has finished, then try again";

[[noreturn]] void fail_changed(const aio::Path& path) {
  throw Error(Fault{.kind = ErrorKind::damaged,
                    .cause = "the source changed while it was being read",
                    .operation = "read",
                    .path = to_utf8(path),
                    .advice = change_advice});
}

// The files that have matched their recorded hashes, so that a Reader hashes each only once.
class MatchedRecords {
public:
  [[nodiscard]] bool contains(const aio::Path& path, const aio::FileStatus& status) {
    const std::lock_guard lock(mutex_);
    const auto found = files_.find(path);
    return found != files_.end() && found->second == status;
  }
  void add(const aio::Path& path, const aio::FileStatus& status) {
    const std::lock_guard lock(mutex_);
    files_[path] = status;
  }

private:
  std::mutex mutex_;
  std::map<aio::Path, aio::FileStatus> files_;
};

MatchedRecords& matched_records(aio::Context& context) {
  return context.kept<MatchedRecords>("matched records");
}

} // namespace

// A worker's range starts in one block and ends in another.
OpenFiles::OpenFiles(aio::Context& context, aio::Caching bulk)
    : context_(context), bulk_(bulk),
      checked_blocks_(
          {.most_slabs = 2 * std::size_t{context.staffing(UINT32_MAX, 0).workers} + 2}) {}

void OpenFiles::close_all() {
  const std::lock_guard lock(mutex_);
  recent_.clear();
}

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

const CoveredFile* SourceFile::covered() const {
  const std::lock_guard lock(mutex_);
  if (has_searched_) return covered_.get();
  if (std::optional<Cover> found = find_cover(files_.context(), path_)) {
    covered_ = std::make_unique<CoveredFile>(
        files_.context(), std::move(*found), path_, size_bytes(),
        std::bind_front(&SourceFile::read_unchecked, this), files_.checked_blocks());
  }
  has_searched_ = true;
  return covered_.get();
}

const Cover* SourceFile::cover() const {
  const CoveredFile* file = covered();
  return file != nullptr ? &file->cover() : nullptr;
}

void SourceFile::read(std::uint64_t offset, std::span<std::byte> out) const {
  const CoveredFile* file = covered();
  file != nullptr ? file->read(offset, out) : read_unchecked(offset, out);
}

void SourceFile::read_unchecked(std::uint64_t offset, std::span<std::byte> out) const {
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
  aio::Context& context = files_.context();
  const auto record = cover() == nullptr ? find_recorded_hash(context, path_) : std::nullopt;
  std::optional<Fault> mismatch;
  if (record && !matched_records(context).contains(path_, status_)) {
    mismatch = hub::compare_record(context, *record, size_bytes(), [&](const aio::HashInput& add) {
      std::vector<std::byte> buffer(std::min<std::uint64_t>(size_bytes(), 1 << 20));
      for (std::uint64_t at = 0; at < size_bytes(); at += buffer.size()) {
        const auto bytes =
            std::span(buffer).first(std::min<std::uint64_t>(buffer.size(), size_bytes() - at));
        read_unchecked(at, bytes);
        add(bytes);
      }
    });
    if (!mismatch) matched_records(context).add(path_, status_);
  }
  if (aio::status_if_present(context, path_) != status_) {
    if (cover() != nullptr) checkpoint::check_not_replaced(context, *cover()->stored);
    fail_changed(path_);
  }
  if (!mismatch) return;
  mismatch->path = to_utf8(path_);
  throw Error(std::move(*mismatch));
}

} // namespace dscheckpoint::interop
