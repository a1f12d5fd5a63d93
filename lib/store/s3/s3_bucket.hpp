// The Bucket driver for Amazon S3 and the servers that speak its protocol.
#pragma once

#include "store/bucket/upload_check.hpp"
#include "store/s3/client.hpp"

namespace dscheckpoint::store::s3 {

using bucket::Head;

class S3Bucket final : public bucket::Bucket {
public:
  S3Bucket(aio::Context& context, std::string scheme, std::string name)
      : Bucket(context, std::move(scheme), std::move(name)), client_(*this) {}

  std::optional<Head> head(const std::string& key, std::uint64_t most_bytes,
                           Patience patience) override;
  bool read(const std::string& key, const std::string& etag, std::uint64_t offset,
            std::span<std::byte> out, Patience patience) override;
  std::vector<bucket::Entry> list(const std::string& prefix, bucket::Listing listing,
                                  Patience patience) override;
  std::optional<std::string> put(const std::string& key, std::span<const std::byte> bytes,
                                 const bucket::Condition& condition, Patience patience) override;
  std::shared_ptr<ObjectWriter> upload(const std::string& key, const std::string& note_key,
                                       WriteHints hints, Patience patience) override;
  void abort_upload(const std::string& note, const std::string& key, Patience patience) override;
  bool copy(Bucket& from, const std::string& from_key, const Head& original, const std::string& key,
            const std::string& note_key, Patience patience) override;
  void remove(const std::string& key, Patience patience) override;

  [[nodiscard]] bool copies_on_server() const override { return true; }
  [[nodiscard]] ServerHabits habits() const override;
  [[nodiscard]] std::string identity() const override { return client_.place(); }

  // For Multipart.
  [[nodiscard]] Knowledge& knowledge() const { return client_.knowledge(); }
  Reply send(const Request& request, Patience patience);
  [[noreturn]] void reject(const Request& request, Reply reply, std::string failure = {}) const;

private:
  using Stored = bucket::StoredPut;

  // Both return nothing if the condition does not hold.
  std::optional<Stored> put_in_known_spelling(const std::string& key,
                                              std::span<const std::byte> bytes,
                                              const bucket::Condition& condition,
                                              Patience patience);
  std::optional<Stored> put_with_checksum(const std::string& key, std::span<const std::byte> bytes,
                                          const Headers& conditions, Patience patience);

  Client client_;
};

// Returns the header with which the server checks `bytes`. UploadCheck::compare has none.
Headers checksum_header(UploadCheck check, std::span<const std::byte> bytes);

std::unique_ptr<bucket::Bucket> open_bucket(aio::Context& context, const std::string& scheme,
                                            const std::string& name);

} // namespace dscheckpoint::store::s3
