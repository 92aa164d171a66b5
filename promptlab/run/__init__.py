"""The engine: variants answer the cases, graders score the answers, and a Run holds both."""
