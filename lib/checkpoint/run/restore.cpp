#include "checkpoint/run/restore.hpp"

#include "base/failure.hpp"
#include "checkpoint/group/coordinator.hpp"
#include "format/json.hpp"

namespace dscheckpoint::checkpoint {
namespace {

// The step that rank 0 asks every rank to load, with the ID that its manifest must have.
struct Proposal {
  std::optional<std::uint64_t> step; // none: the run has no checkpoint
  std::string id;
  bool in_mirror = false;
  std::string name; // of its folder
};

std::string encode_proposal(const Proposal& proposal) {
  json::Writer out;
  out.begin_object().key("restore").string(proposal.id).key("name").string(proposal.name);
  if (proposal.step) out.key("step").whole(*proposal.step);
  if (proposal.in_mirror) out.key("mirror").whole(1);
  return out.end_object().take();
}

Proposal decode_proposal(const std::string& body) {
  const json::Document document(body);
  const auto step = document.root().find("step");
  return {step ? std::optional(step->whole()) : std::nullopt,
          std::string(document.root().at("restore").string()),
          document.root().find("mirror").has_value(),
          std::string(document.root().at("name").string())};
}

// The Fault::operation of a rank that does not find the step which rank 0 has proposed.
constexpr const char* finding_step = "find";

Fault met_on(std::uint32_t rank, const Error& error) {
  Fault fault = error.fault();
  fault.cause = text("on rank {}: {}", rank, fault.cause);
  return fault;
}

// One rank's side of a resume. Each proposal is one call of the group, whose outcome is an empty
// string if every rank has loaded the step.
class Restoration {
public:
  Restoration(const RunFolder& folder, const ManagerOptions& options, const StepChoice& wanted,
              const RestoreWork& work)
      : folder_(folder), options_(options), wanted_(wanted), work_(work),
        context_(options.save.io) {}

  std::optional<std::uint64_t> run() {
    for (bool first = true, settled = false; !settled; first = false) {
      const CallId call = work_.next_call();
      const std::unique_ptr<Coordinator> coordinator = make_coordinator(context_, call, "resume");
      coordinator->attend([&] {
        if (first) work_.prepare();
        settled = call.rank == 0 ? lead(*coordinator, call) : follow(*coordinator, call);
      });
    }
    return proposal_.step;
  }

private:
  [[nodiscard]] Reader open() const {
    IoOptions io = options_.save.io;
    io.shared_reads = io.shared_reads || (options_.save.group && options_.save.group->size() > 1);
    if (proposal_.in_mirror && options_.mirror.empty()) {
      refuse("rank 0 resumes from its mirror, and this rank's Manager has none");
    }
    return open_step(proposed_place(), io);
  }

  [[nodiscard]] store::Place proposed_place() const {
    const store::Place root = proposal_.in_mirror ? store::Place(options_.mirror) : folder_.root();
    return root / from_utf8(proposal_.name);
  }

  // Sets `proposal_` to the next candidate whose manifest can be read, and opens that step.
  std::optional<Reader> propose() {
    proposal_ = {};
    if (options_.mirror.empty() && !folder_.exists(context_)) return {};
    if (!candidates_) {
      // A Manager can load a framework's steps too, but only those that have a manifest.
      Naming naming = folder_.naming();
      if (options_.mirror.empty())
        naming = {RunFolder::detect(context_, folder_.root()).naming().prefix, ""};
      candidates_.emplace(context_, RunFolder(folder_.root(), naming), options_.on_warning,
                          options_.mirror, wanted_);
    }
    while (const Step* step = candidates_->next()) {
      candidate_ = *step;
      proposal_ = {step->step, {}, step->in_mirror, step->name};
      try {
        Reader reader = open();
        const std::optional<RunRecord>& run = reader.outline().run;
        if (run && !run->pruned.empty() && !wanted_.takes_pruned) { // since it was listed
          throw Error(pruned_fault(step->path, run->pruned));
        }
        proposal_.id = reader.outline().id;
        return reader;
      } catch (const Error& error) {
        pass_over(error);
      }
    }
    proposal_ = {};
    return std::nullopt;
  }

  bool lead(Coordinator& coordinator, const CallId& call) {
    const std::optional<Reader> reader = propose();
    coordinator.broadcast(encode_proposal(proposal_));
    std::optional<Fault> found;
    const auto note_failure = [&](const Error& error) {
      if (found) return;
      found = error.fault();
      pass_over(error);
    };
    try {
      if (reader) work_.load(proposal_.step.value(), *reader);
    } catch (const Error& error) {
      note_failure(call.is_alone() || !is_damage(error) ? error : Error(met_on(0, error)));
    }
    coordinator.gather([&](const format::Note& note) {
      if (note.faults.empty()) return;
      Fault fault = note.faults.front();
      if (fault.operation == finding_step) fault.kind = ErrorKind::io; // it stops the resume
      note_failure(Error(fault));
    });
    if (reader && !found) {
      candidates_.value().accept();
      work_.on_resumed(candidate_, candidates_.value());
    }
    coordinator.prepare_outcome(found ? found->describe() : "");
    coordinator.conclude();
    return !found;
  }

  // Rejects the candidate. Rethrows the error unless the step is damaged or has been replaced.
  void pass_over(const Error& error) {
    if (candidates_.value().reject(error)) work_.on_damage(candidate_);
  }

  bool follow(Coordinator& coordinator, const CallId& call) {
    proposal_ = decode_proposal(coordinator.await_broadcast());
    std::vector<Fault> damage;
    try {
      if (proposal_.step) load_proposed(*proposal_.step);
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      damage.push_back(met_on(call.rank, error));
    }
    coordinator.gather([&](const format::Note& note) {
      if (damage.empty()) damage = note.faults;
    });
    coordinator.report({}, std::move(damage));
    return coordinator.await_outcome().empty();
  }

  void load_proposed(std::uint64_t step) const {
    const auto open_proposed = [&] {
      Reader reader = open();
      if (reader.outline().id != proposal_.id) {
        throw Error(Fault{.kind = ErrorKind::incomplete,
                          .cause = "it is not the checkpoint that rank 0 sees",
                          .path = to_utf8(proposed_place())});
      }
      return reader;
    };
    // Rank 0 has just read this manifest, so its absence here is no damage. If the step has been
    // replaced meanwhile, rank 0 finds that out and lists the run again.
    const auto blame_the_path = [](Fault& fault) {
      if (fault.kind != ErrorKind::incomplete) return;
      fault.operation = finding_step;
      fault.advice = "All ranks must name the same run folder and the same mirror, and see them";
    };
    work_.load(step, amending(open_proposed, blame_the_path));
  }

  const RunFolder& folder_;
  const ManagerOptions& options_;
  const StepChoice& wanted_;
  const RestoreWork& work_;
  aio::Context context_;
  std::optional<Candidates> candidates_; // only on rank 0
  Step candidate_;
  Proposal proposal_;
};

} // namespace

std::optional<std::uint64_t> restore(const RunFolder& folder, const ManagerOptions& options,
                                     const StepChoice& wanted, const RestoreWork& work) {
  return Restoration(folder, options, wanted, work).run();
}

} // namespace dscheckpoint::checkpoint
