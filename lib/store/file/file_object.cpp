#include "store/file/file_object.hpp"

#include "aio/channel.hpp"
#include "base/failure.hpp"

namespace dscheckpoint::store {
namespace {

bool is_device_failure(const aio::OsError& error) {
  return error.kind() == ErrorKind::io && error.cause() == aio::Cause::other;
}

template <class Work> auto reading(Work&& work) {
  try {
    return work();
  } catch (const aio::OsError& error) {
    if (is_device_failure(error)) throw Unreadable(error.fault());
    throw;
  }
}

aio::Caching caching_for(bool bulk) { return bulk ? aio::Caching::direct : aio::Caching::buffered; }

class FileObject final : public Object {
public:
  explicit FileObject(std::shared_ptr<aio::File> file)
      : file_(std::move(file)), status_(status_of_file(file_->status())) {}

  [[nodiscard]] const Path& path() const override { return file_->path(); }
  [[nodiscard]] const ObjectStatus& status() const override { return status_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override {
    reading([&] { file_->read(offset, out); });
  }

  [[nodiscard]] const std::shared_ptr<aio::File>& file() const { return file_; }

private:
  std::shared_ptr<aio::File> file_;
  ObjectStatus status_;
};

class FileWriter final : public ObjectWriter, public Flusher::Client {
public:
  FileWriter(aio::Context& context, const Path& path, WriteHints hints, Flusher* flusher)
      : file_(std::make_shared<aio::File>(context, path, aio::Access::create,
                                          caching_for(hints.bulk))),
        hints_(std::move(hints)), flusher_(flusher),
        reserved_(hints_.most_bytes > 0 && file_->reserve(hints_.most_bytes, hints_.exact)),
        end_(hints_.aligned_count * hints_.aligned_bytes) {}
  FileWriter(const FileWriter&) = delete;
  FileWriter& operator=(const FileWriter&) = delete;
  ~FileWriter() override {
    if (flusher_ != nullptr) flusher_->forget(*this);
  }

  std::uint64_t append(std::span<const std::byte> bytes) override {
    const std::uint64_t offset = place(bytes.size());
    file_->write(offset, bytes);
    if (flusher_ != nullptr && offset == 0) flusher_->calibrate(*this);
    return offset;
  }

  void finish() override {
    if (flusher_ != nullptr) flusher_->forget(*this);
    if (early_failure_) std::rethrow_exception(early_failure_);
    if (reserved_ && end_ < hints_.most_bytes) file_->resize(end_);
    file_->sync();
    file_->close();
  }

  [[nodiscard]] bool has_backlog() const override {
    return flusher_ != nullptr && flusher_->busy();
  }

  // A failure here fails the object, although its final sync may well succeed.
  void sync_early() noexcept override {
    if (early_failure_) return;
    try {
      amending([&] { file_->sync(); }, hints_.on_failure);
    } catch (...) {
      early_failure_ = std::current_exception();
    }
  }

  std::uint64_t place(std::size_t size_bytes) {
    if (size_bytes == hints_.aligned_bytes) {
      const std::uint64_t number = aligned_taken_++;
      if (number < hints_.aligned_count) return number * size_bytes;
    }
    return end_.fetch_add(size_bytes);
  }

  void note_written(std::size_t size_bytes) {
    if (flusher_ != nullptr) flusher_->note_written(*this, size_bytes);
  }

  [[nodiscard]] const std::shared_ptr<aio::File>& file() const { return file_; }

private:
  std::shared_ptr<aio::File> file_;
  WriteHints hints_;
  Flusher* flusher_;
  bool reserved_;
  std::atomic<std::uint64_t> end_;
  std::atomic<std::uint64_t> aligned_taken_{0};
  std::exception_ptr early_failure_;
};

class FileChannel final : public Channel {
public:
  FileChannel(aio::Context& context, unsigned depth, std::size_t buffer_bytes)
      : channel_(context, depth, buffer_bytes) {}

  std::span<std::byte> acquire() override { return channel_.acquire(); }

  void read(const std::shared_ptr<Object>& object, std::uint64_t offset, std::span<std::byte> bytes,
            Callback callback) override {
    channel_.start(
        dynamic_cast<FileObject&>(*object).file(), aio::Direction::read, offset, bytes,
        [callback = std::move(callback)](const aio::Transfer& transfer) {
          const std::optional<aio::OsError> error = transfer.error();
          callback({transfer.bytes(), transfer.fault(), error && is_device_failure(*error)});
        });
  }

  std::uint64_t append(const std::shared_ptr<ObjectWriter>& object, std::span<std::byte> bytes,
                       Callback callback) override {
    const auto writer = std::static_pointer_cast<FileWriter>(object);
    const std::uint64_t offset = writer->place(bytes.size());
    channel_.start(writer->file(), aio::Direction::write, offset, bytes,
                   [writer, callback = std::move(callback)](const aio::Transfer& transfer) {
                     if (!transfer.fault()) writer->note_written(transfer.bytes().size());
                     callback({transfer.bytes(), transfer.fault()});
                   });
    return offset;
  }

  void poll() override { channel_.poll(); }
  void drain() override { channel_.drain(); }
  void limit_open_objects() override { channel_.limit_open_files(); }
  [[nodiscard]] std::size_t in_flight() const override { return channel_.in_flight(); }

private:
  aio::Channel channel_;
};

} // namespace

ObjectStatus status_of_file(const aio::FileStatus& status) {
  return {status.type == aio::FileType::regular, status.size_bytes,
          text("{} {} {} {}", status.device, status.inode, status.modified_ns, status.changed_ns)};
}

std::shared_ptr<Object> open_file(aio::Context& context, const Path& path, ReadHints hints) {
  return reading([&]() -> std::shared_ptr<Object> {
    const std::shared_ptr<aio::File> file =
        aio::File::open_if_present(context, path, aio::Access::read, caching_for(hints.bulk));
    if (!file) return nullptr;
    const auto object = std::make_shared<FileObject>(file);
    if (hints.from_storage && object->status().regular && !file->direct()) file->drop_cache();
    return object;
  });
}

std::shared_ptr<ObjectWriter> create_file(aio::Context& context, const Path& path, WriteHints hints,
                                          Flusher* flusher) {
  return std::make_shared<FileWriter>(context, path, std::move(hints), flusher);
}

std::unique_ptr<Channel> make_file_channel(aio::Context& context, unsigned depth,
                                           std::size_t buffer_bytes) {
  return std::make_unique<FileChannel>(context, depth, buffer_bytes);
}

} // namespace dscheckpoint::store
