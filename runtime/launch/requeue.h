// The files through which mrun and its job script tell each other that a run has saved. Rank 0 keeps them.
#pragma once

#include <filesystem>

namespace mplan {

// The job script requeues a failed job that has saved. A failure that each job would meet again after a save
// must take that mark back, on rank 0 and after the last save.
void ForbidRequeue();

// Notes, outside the run's folder, that it holds a checkpoint. The note stays until the run is finished.
void NoteCheckpoint();
void NoteFinishedRun();

// For a folder without a checkpoint. Throws if an earlier job has noted one.
void RequireNoEarlierSave(const std::filesystem::path& folder);

}  // namespace mplan
