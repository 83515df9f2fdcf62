"""Operations on a whole ExportedProgram: export, validation, signatures, state and execution."""
