#include "store/file/file_object.hpp"

#include "aio/channel.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "store/file/stream_writer.hpp"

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
      : file_(std::move(file)), opened_(file_->status()), status_(status_of_file(opened_)) {}

  [[nodiscard]] const Path& path() const override { return file_->path(); }
  [[nodiscard]] const ObjectStatus& status() const override { return status_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override {
    reading([&] { file_->read(offset, out); });
  }
  [[nodiscard]] bool needs_whole_pages() const override { return file_->direct(); }
  [[nodiscard]] bool has_changed() const override {
    const aio::FileStatus now = file_->status();
    return now.size_bytes != opened_.size_bytes || now.modified_ns != opened_.modified_ns ||
           now.inode != opened_.inode;
  }

  [[nodiscard]] const std::shared_ptr<aio::File>& file() const { return file_; }

private:
  std::shared_ptr<aio::File> file_;
  aio::FileStatus opened_;
  ObjectStatus status_;
};

std::shared_ptr<Object> object_of(const std::shared_ptr<aio::File>& file, ReadHints hints) {
  auto object = std::make_shared<FileObject>(file);
  if (!object->status().regular) return object;
  if (!hints.from_storage) file->use_cache(hints.shared, object->status().size_bytes);
  if (hints.from_storage && !file->direct()) file->drop_cache();
  return object;
}

// Each append is written before it returns.
class PlainWriter final : public ObjectWriter {
public:
  PlainWriter(aio::Context& context, const Path& path, bool bulk)
      : file_(context, path, aio::Access::create, caching_for(bulk)) {}

  std::uint64_t append(std::span<const std::byte> bytes, const OnPlaced& on_placed) override {
    const std::lock_guard lock(mutex_);
    on_placed(end_);
    if (bytes.size() % limits::page_bytes != 0) file_.leave_direct();
    file_.write(end_, bytes);
    return std::exchange(end_, end_ + bytes.size());
  }

  void finish() override {
    file_.sync();
    file_.close();
  }

private:
  aio::File file_;
  std::mutex mutex_;
  std::uint64_t end_ = 0;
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

  void drain() override { channel_.drain(); }
  void limit_reads(unsigned count) override {
    while (channel_.in_flight() >= count) channel_.wait_one();
  }
  void limit_open_objects() override { channel_.limit_open_files(); }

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
    return file ? object_of(file, hints) : nullptr;
  });
}

std::shared_ptr<Object> open_existing_file(aio::Context& context, const Path& path,
                                           ReadHints hints) {
  return object_of(
      std::make_shared<aio::File>(context, path, aio::Access::read, caching_for(hints.bulk)),
      hints);
}

std::shared_ptr<ObjectWriter> create_file(aio::Context& context, const Path& path, WriteHints hints,
                                          const aio::VolumeStatus& volume) {
  if (hints.depth == 0) return std::make_shared<PlainWriter>(context, path, hints.bulk);
  return std::make_shared<StreamWriter>(context, path, std::move(hints), volume);
}

std::unique_ptr<Channel> make_file_channel(aio::Context& context, unsigned depth,
                                           std::size_t buffer_bytes) {
  return std::make_unique<FileChannel>(context, depth, buffer_bytes);
}

} // namespace dscheckpoint::store
