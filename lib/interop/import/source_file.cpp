#include "interop/import/source_file.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "interop/sources.hpp"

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
OpenFiles::OpenFiles(aio::Context& context)
    : context_(context),
      checked_blocks_(
          {.most_slabs = 2 * std::size_t{context.staffing(UINT32_MAX, 0).workers} + 2}) {}

void OpenFiles::close_all() {
  const std::lock_guard lock(mutex_);
  recent_.clear();
}

std::shared_ptr<store::Object> OpenFiles::get(const checkpoint::PlainFile& file) {
  if (!file.place().is_local()) return file.open({}); // sources.hpp keeps those open
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<store::Object>& object : recent_) {
    if (object->path().native() == file.place().path().native()) return object;
  }
  if (recent_.size() == most_open_files) recent_.pop_back();
  return recent_.emplace_front(file.open({}));
}

std::shared_ptr<store::Object> SourceFile::open(store::ReadHints hints) const {
  std::shared_ptr<store::Object> object = open_source(files_.context(), path_, hints);
  if (!has_status(*object, status_)) fail_changed(path_);
  return object;
}

void SourceFile::explain(Fault& fault) const {
  if (fault.kind != ErrorKind::damaged || fault.advice == change_advice) return;
  fault.cause = "the source changed while it was being read: " + fault.cause;
  fault.advice = change_advice;
}

std::vector<PlainPiece> SourceFile::plain_pieces(std::uint64_t offset,
                                                 std::uint64_t size_bytes) const {
  if (cover() != nullptr && cover()->shards.empty()) return {}; // the manifest has its checksum
  return {{this, offset, size_bytes}};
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
  constexpr std::size_t step_bytes = std::size_t{16} << 20;
  const auto read_in_steps = [&] {
    for (std::size_t at = 0; at < out.size(); at += step_bytes) {
      files_.poll();
      files_.get(*this)->read(offset + at, out.subspan(at, std::min(step_bytes, out.size() - at)));
    }
  };
  amending(read_in_steps, [&](Fault& fault) { explain(fault); });
}

void SourceFile::check_unchanged() const {
  aio::Context& context = files_.context();
  const auto record = cover() == nullptr ? find_recorded_hash(context, path_) : std::nullopt;
  std::optional<Fault> mismatch;
  const std::lock_guard lock(hash_mutex_);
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
  if (find_source(context, path_) != status_) {
    if (cover() != nullptr) checkpoint::check_not_replaced(context, *cover()->stored);
    fail_changed(path_);
  }
  if (!mismatch) return;
  mismatch->path = to_utf8(path_);
  throw Error(std::move(*mismatch));
}

} // namespace dscheckpoint::interop
